"""What a rank's spike watch reads and sends, with a device that lags behind Python."""

import dataclasses
import types

import numpy as np
import pytest

from elaunch import frameworks
from elaunch.protocol.events import SpikeFound, Stage
from elaunch.protocol.plan import RankContext
from elaunch.system.status_page import StatusPage
from elaunch.worker.link import AgentLink
from elaunch.worker.spike_watch import SpikeWatch

LOSSES = [1.0] * 40 + [1e3] * 20


class LaggingDevice:
    """A framework whose scalars are (step, value), and reach the host when the test says so."""

    finished = 0

    def keep_scalar(self, value):
        return value

    def fetch_scalar(self, value):
        return value[1], lambda: value[0] < self.finished

    def local_scalar(self, value):
        return value


def watch_for(on_spike, link=None):
    sent = []
    link = link or AgentLink(StatusPage())
    link = dataclasses.replace(link, channel=types.SimpleNamespace(send=sent.append))
    return SpikeWatch(RankContext(None, 0, on_spike=on_spike), 0, link), sent


def test_every_step_is_judged_once_its_loss_has_reached_the_host(monkeypatch):
    device, (watch, sent) = LaggingDevice(), watch_for("warn")
    monkeypatch.setattr(frameworks, "imported", lambda: [device])
    for step, loss in enumerate(LOSSES):
        watch.add(step, {"loss": (step, loss)})
    assert sent == []
    device.finished = len(LOSSES)
    watch.add(len(LOSSES), {})
    assert [each.spike.noticed for each in sent] == [40]


@pytest.mark.parametrize(("on_spike", "messages"), [("warn", 0), ("rollback", 1)])
def test_a_healthy_ranks_messages_do_not_grow_with_its_steps(on_spike, messages):
    watch, sent = watch_for(on_spike)
    for step in range(2000):
        watch.add(step, {"loss": 1.0, "grad_norm": 0.5})
    assert len(sent) == messages


@pytest.mark.parametrize(
    ("name", "is_watched"),
    [
        *(
            (name, True)
            for name in ("grad_norm", "gnorm", "train/grad_norm", "grad_2.0_norm_total")
        ),
        *((name, False) for name in ("weight_norm", "val_loss", "grad_2.0_norm/fc.bias")),
    ],
)
def test_a_gradient_norm_is_known_by_its_name(name, is_watched):
    watch, sent = watch_for("warn")
    for step, value in enumerate(LOSSES):
        watch.add(step, {name: value})
    assert any(isinstance(each, SpikeFound) for each in sent) == is_watched


@pytest.mark.parametrize("value", [None, "text", [1, 2], 0, 0.0])
def test_a_stage_without_a_loss_may_commit_anything_in_its_place(value):
    watch, sent = watch_for("warn")
    for step in range(50):
        watch.add(step, {"loss": value})
    assert sent == []


def test_the_last_snapshot_is_held_only_while_a_spike_is_suspected():
    (watch, _), held = watch_for("rollback"), []
    for step, loss in enumerate([*LOSSES[:43], 1.0, 1.0]):
        watch.add(step, {"loss": loss})
        held += [step + 1] * watch.holds_snapshot(step + 1)
    assert held == [41, 42, 43]


@pytest.mark.parametrize(("stage", "spikes"), [(Stage.AFTER_LOOP, 1), (Stage.PAUSED, 0)])
def test_an_open_suspicion_counts_at_the_runs_end_but_not_at_a_pause(stage, spikes):
    link = AgentLink(StatusPage())
    watch, sent = watch_for("warn", link)
    for step, loss in enumerate(LOSSES[:42]):
        watch.add(step, {"loss": loss})
    link.page.set_stage(stage)
    link.report_success()
    assert len(sent) == spikes


@pytest.mark.parametrize("kind", [np.float64, np.float32, np.asarray, int, bool])
def test_any_kind_of_number_can_be_stored_with_the_history(kind):
    watch, _ = watch_for("warn")
    watch.add(0, {"loss": kind(1.0)})
    assert b"loss" in watch.extras(1)["spike_history"].value
