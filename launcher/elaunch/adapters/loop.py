"""Reports a Trainer or Lightning loop to the launcher. Without a launcher, it does nothing."""

import contextlib
import functools
import os
import time
from collections.abc import Mapping
from typing import Any

from elaunch.checkpoint.group import joined_group
from elaunch.protocol.errors import UsageError
from elaunch.protocol.events import Action, Restored, Saved, Stage, covers
from elaunch.protocol.intervals import passes
from elaunch.protocol.plan import DRILL_VARIABLE
from elaunch.worker.coordination import AgentCoordinator
from elaunch.worker.metrics import MetricSampler
from elaunch.worker.program.attaching import link_for_api
from elaunch.worker.signals import PreemptionSignals, shield_loader_workers


@functools.cache
def _coordinator() -> AgentCoordinator | None:
    """The process has one coordinator, even if it trains several models."""
    link = link_for_api()
    return AgentCoordinator(link.page, link.channel, period=0) if link.channel else None


class FrameworkLoop:
    """The part that the callbacks share: steps, phases, metrics, saves and preemption."""

    def __init__(self) -> None:
        self._link = link = link_for_api()
        self.run = link.rank_context.run if link.rank_context else None
        context = link.rank_context
        if context and (context.run.replay is not None or context.retry_plan.skip):
            raise UsageError("only a job.steps loop can replay or skip a step")
        if self.run and self.run.checkpoint.init_from:
            raise UsageError(
                "only job.restore reads checkpoint.init_from; with Trainer or Lightning, load the "
                "weights in the script, for example with elaunch.load"
            )
        if context and DRILL_VARIABLE in os.environ:
            raise UsageError(
                "only a job.steps loop can be drilled: Trainer and Lightning keep checkpoints in "
                "the script's own folder, where a drill would resume from a real run's, or "
                "overwrite them"
            )
        link.page.set_uses_api()
        if self.run:
            shield_loader_workers(self.run.signals)
        self._metrics, self._signals = MetricSampler(link), PreemptionSignals()
        self._leads = False
        self._step = 0
        self._total: int | None = None
        self.pausing = False

    def __reduce__(self) -> tuple[type["FrameworkLoop"], tuple[()]]:
        """Callbacks get copied and pickled, but the link to the agent cannot be."""
        return FrameworkLoop, ()

    def begin(
        self, step: int, total: int | None, source: str | None, replace_sigterm: bool
    ) -> None:
        """Set `replace_sigterm` if the framework has a SIGTERM handler that does not save."""
        self._leads, self._step, self._total = joined_group().leads, step, total
        if source and self._leads:
            self._link.send(Restored(step, source, by_framework=True))
        self._link.page.set_step(step)
        self._link.page.begin_loop()
        if self.run:
            self._signals.catch(self.run.signals, replace_sigterm)

    def finish_step(self, step: int) -> bool:
        """Record the step, and return whether to save now. Every rank gets the same answer."""
        coordinator, previous = _coordinator(), self._step
        if coordinator is None or self.run is None or step == previous:
            return False
        if self._signals.consume():
            coordinator.request(Action.PAUSE, previous)
        for finished in range(previous + 1, step + 1):
            self._step = finished
            self._link.page.finish_step(finished)
        actions, settings = coordinator.due(step), self.run.checkpoint
        self.pausing |= Action.PAUSE in actions
        # The framework decides when to save, unless the user has set an interval.
        timed = settings.every.seconds is not None and covers(actions, Action.SAVE)
        return self.pausing or timed or passes(previous, step, settings.every.steps)

    def report_metrics(self, metrics: Mapping[str, Any]) -> None:
        if self._leads:
            with contextlib.suppress(UsageError):  # a logged value may not be a scalar
                self._metrics.offer(self._step, self._total, dict(metrics))

    def enter_phase(self, name: str) -> None:
        """Enter a phase, which lasts until the next call. The empty name means ordinary steps."""
        if self.run and (name or self._link.page.status().phase):
            limits = {"": 0.0, "save": self.run.timeouts.checkpoint}
            self._link.page.set_phase(name, limits.get(name, self.run.timeouts.collective))

    def saved(self, path: str | None, size: int, began: float) -> None:
        """Report a save that all ranks have finished. `path` is None if it is not resumable.

        If the save was for a preemption, this ends the process.
        """
        if self.run is None:
            return
        seconds = time.monotonic() - began
        self._link.page.add_saving(seconds)
        if self._leads:
            self._link.send(Saved(self._step, seconds, size if path else None, place=path))
        self.enter_phase("")
        if self.pausing:
            self._link.page.set_stage(Stage.PAUSED)
            raise SystemExit(0)

    def end(self, finished: bool = True) -> None:
        self._signals.release()
        if self._link.page.status().stage is not Stage.PAUSED:
            self.enter_phase("")
            self._link.page.set_stage(Stage.AFTER_LOOP if finished else Stage.LEFT_LOOP)

    def warn(self, text: str) -> None:
        self._link.log(text, warning=True)
