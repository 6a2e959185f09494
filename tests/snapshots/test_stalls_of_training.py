"""What a rank counts as the cost of a snapshot, with a stand-in for CUDA and for the clock."""

import collections
import os
import sys
import threading
from types import SimpleNamespace

import pytest
import torch

from elaunch.checkpoint.flatten import flatten_tree
from elaunch.checkpoint.group import Group
from elaunch.frameworks.torch import arrays, snapshot_copier
from elaunch.snapshots import client, copying, messages
from elaunch.system.memory import memfd_create

PINNING, BACKWARD, REST_OF_COPY = 2.0, 30.0, 500.0


class FakeServer:
    """Grants two slots in share."""

    def __init__(self):
        self.stalls, self._request = [], None

    def send(self, message):
        if isinstance(message, messages.Reserve):
            self._request = message
        elif isinstance(message, messages.Filled):
            self.stalls.append(message.stall)

    def is_readable(self, patience):
        return True

    def receive(self):
        return messages.Granted(self._request.step % 2, 0, 4096, [0, 1])

    def take_descriptors(self, count):
        descriptor = memfd_create("slot")
        os.ftruncate(descriptor, 4096)
        return [descriptor]


class Rank:
    """Time passes only while memory is pinned, and while the rank waits for its device."""

    def __init__(self, monkeypatch):
        self.now, self.saving, self.warnings, self.pins = 0.0, 0.0, [], 0
        self.status, self.snapshot_server, self.arrived = 0, FakeServer(), threading.Event()
        self._is_behind = False
        rank = self

        class Waiter(threading.Thread):
            def join(self):
                rank.now += REST_OF_COPY
                rank.arrived.set()
                super().join()
                rank.arrived.clear()

        runtime = SimpleNamespace(cudaHostRegister=self._pin, cudaGetErrorString="error {}".format)
        clock = SimpleNamespace(monotonic=lambda: self.now)
        hooks = sys.modules["torch.optim.optimizer"], "_global_optimizer_pre_hooks"
        monkeypatch.setattr(*hooks, collections.OrderedDict())
        monkeypatch.setattr(arrays, "on_host", lambda tensor: False)
        monkeypatch.setattr(torch.cpu.Event, "synchronize", lambda _: self._synchronize())
        monkeypatch.setattr(snapshot_copier, "threading", SimpleNamespace(Thread=Waiter))
        monkeypatch.setattr(snapshot_copier, "time", clock)
        monkeypatch.setattr(client, "time", clock)
        monkeypatch.setattr(client.Channel, "connect", lambda *_: self.snapshot_server)
        self._cuda = SimpleNamespace(is_initialized=lambda: True, cudart=lambda: runtime)

        rank_context = SimpleNamespace(snapshot_server="server", per_node=1, peers=None, attempt=0)
        page = SimpleNamespace(add_saving=self._add_saving)
        self.snapshots = client.SnapshotClient(rank_context, Group(), page, self.warnings.append)
        self.model = torch.nn.Linear(3, 3)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)

    def step(self):
        self.model(torch.ones(3)).sum().backward()
        self._is_behind = True
        self.optimizer.step()
        self._is_behind = False

    def snapshot(self, step):
        layout = copying.layout_of(flatten_tree([self.model, self.optimizer], 0), 1, 1, None)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "cuda", self._cuda)
            patch.setattr(torch, "zeros", lambda *_, **__: None)
            assert self.snapshots.take(step, layout, due=False, verified=True, spent=0.0)

    def _pin(self, *_):
        self.now, self.pins = self.now + PINNING, self.pins + 1
        return self.status

    def _synchronize(self):
        if threading.current_thread() is not threading.main_thread():
            assert self.arrived.wait(60)
        elif self._is_behind:
            self.now += BACKWARD

    def _add_saving(self, seconds):
        self.saving += seconds


@pytest.fixture
def rank(monkeypatch):
    made = Rank(monkeypatch)
    yield made
    made.snapshots.finish_copy()


def test_pinning_and_the_wait_in_the_optimizers_step_are_counted_and_the_backward_pass_is_not(rank):
    for step in range(3):
        rank.step()
        rank.snapshot(step)
    rank.step()
    assert rank.snapshot_server.stalls == [PINNING, PINNING + REST_OF_COPY, REST_OF_COPY]
    assert rank.saving == 2 * REST_OF_COPY  # the commit times itself, and so the pinning
    assert rank.now == 2 * (PINNING + BACKWARD + REST_OF_COPY)
    assert not rank.warnings


def test_a_wait_for_the_copy_at_the_next_commit_is_counted_too(rank):
    for step in range(2):
        rank.step()
        rank.snapshot(step)
    rank.snapshots.finish_copy()
    assert (rank.snapshot_server.stalls[-1], rank.saving) == (PINNING + REST_OF_COPY, REST_OF_COPY)


def test_a_refused_pinning_gives_one_warning_and_is_not_tried_again(rank):
    rank.status = 2
    for step in range(4):
        rank.snapshot(step)
    (warning,) = set(rank.warnings)
    assert "could not be pinned (cudaHostRegister: error 2)" in warning
    assert (rank.pins, len(rank.snapshot_server.stalls)) == (2, 4)
