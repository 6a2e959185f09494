"""Runs a training under the callback as one rank in this process, with no launcher."""

import contextlib
import gc
import os
import signal
import sys
from dataclasses import dataclass, field

import msgspec
import pytest
from accelerate.state import AcceleratorState, GradientState
from torch.utils.data import DataLoader, _utils

from elaunch.adapters import lightning, ownership, randomness, transformers
from elaunch.checkpoint import fencing
from elaunch.checkpoint.storage import open_folder
from elaunch.config import parsing, settings
from elaunch.protocol.plan import RankContext, RetryPlan, RunConfig
from elaunch.system.status_page import StatusPage
from elaunch.worker import start
from elaunch.worker.link import AgentLink
from harness import WORKLOADS

sys.path.append(str(WORKLOADS))
from framework_jobs import with_lightning, with_trainer

FRAMEWORKS = {"trainer": with_trainer, "lightning": with_lightning}


class Crash(Exception):
    pass


@dataclass(frozen=True)
class RecordingLink(AgentLink):
    sent: list = field(default_factory=list)

    def send(self, message):
        self.sent.append(message)

    def log(self, text, warning=False):
        self.sent.append(text)

    warn_once = log


class Run:
    """One run in a folder. Each of its attempts stores every step."""

    def __init__(self, folder, framework):
        folder.mkdir(exist_ok=True)
        self.folder, self.train = folder, FRAMEWORKS[framework]
        self.batches = []  # of all attempts, as (step, rows)
        self.sent = []

    @property
    def messages(self):
        return "\n".join(each for each in self.sent if isinstance(each, str))

    def attempt(self, options, crash_at=None, nan_at=None, plan=None, launched=True, **run):
        """`options` may be a function, for objects that each attempt builds anew."""

        def observe(step, rows):
            if step == crash_at:
                raise Crash
            self.batches.append((step, rows))
            return float("nan") if step == nan_at else None

        self.link = link = RecordingLink(
            StatusPage(), self._context(plan, run) if launched else None
        )
        with pytest.MonkeyPatch.context() as patch, contextlib.chdir(self.folder), _own_sigterm():
            for adapter in (lightning, transformers):
                patch.setattr(adapter, "link_for_api", lambda: link)
            # Each attempt is a new process.
            patch.setattr(start, "_jobs", [])
            patch.setattr(ownership, "_used", set())
            patch.setattr(lightning.own_checkpoints, "_FIT_NUMBERS", iter(range(1, 9)))
            patch.setattr(DataLoader, "__iter__", DataLoader.__iter__)
            # These two keep the garbage of earlier attempts from slowing this one.
            patch.setattr(gc, "collect", lambda: 0)
            patch.setattr(_utils, "MP_STATUS_CHECK_INTERVAL", 0.2)
            randomness.seed_persistent_workers_in_every_pass.cache_clear()
            patch.setattr(os, "environ", {**os.environ, "RANK": "0", "WORLD_SIZE": "1"})
            try:
                return self.train(observe, **options() if callable(options) else options)
            finally:
                self.sent += link.sent
                AcceleratorState._reset_state(reset_partial_state=True)
                GradientState._reset_state()

    def crash(self, options, step, **more):
        with pytest.raises(Crash):
            self.attempt(options, crash_at=step, **more)

    def _context(self, plan, changes):
        url = str(self.folder / "store")
        given = settings.CheckpointSettings(every=1, **changes.pop("checkpoint", {}))
        chosen = settings.Settings(checkpoint=given)
        limits = parsing.timeouts(chosen), parsing.checkpoint(chosen, url)
        generation = fencing.claim_generation(open_folder(url))
        run = RunConfig("id", str(self.folder / "run"), generation, None, *limits)
        return RankContext(msgspec.structs.replace(run, **changes), 0, plan or RetryPlan())


@contextlib.contextmanager
def _own_sigterm():
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)
