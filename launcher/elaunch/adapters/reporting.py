"""Reports a loop that resumes from its framework's own checkpoints, and not as a job.

Without a launcher, it does nothing.
"""

import contextlib
import os
import time
from collections.abc import Mapping
from typing import Any

from elaunch.checkpoint.group import joined_group
from elaunch.protocol.errors import UsageError
from elaunch.protocol.events import Action, Restored, Saved, Stage, covers
from elaunch.protocol.intervals import passes
from elaunch.protocol.plan import DRILL_VARIABLE, RunConfig
from elaunch.worker.coordination import agent_coordinator
from elaunch.worker.link import AgentLink
from elaunch.worker.metrics import MetricSampler
from elaunch.worker.signals import PreemptionSignals, shield_loader_workers


def is_rehearsal(run: RunConfig | None) -> bool:
    """Whether this is a drill or a replay, which must leave the framework's folders alone."""
    return run is not None and (run.replay is not None or DRILL_VARIABLE in os.environ)


def explain_no_job(link: AgentLink, reason: str, is_automatic: bool) -> None:
    """Say why a training is not a job. Raise UsageError if the launch cannot do without one."""
    context = link.rank_context
    if context is None:
        return
    if link.page.status().stage < Stage.LOOP:  # Otherwise an earlier training was the job.
        run = context.run
        if is_rehearsal(run) or context.retry_plan.skip:
            raise UsageError(f"this training cannot be drilled, replayed or skipped: {reason}")
        if run.checkpoint.init_from:
            raise UsageError(
                f"this training cannot use checkpoint.init_from: {reason}. Load the weights in the "
                "script, for example with elaunch.load"
            )
    if context.on_spike == "rollback" and link.page.status().stage < Stage.LOOP:
        link.warn_once(f"restart.on_spike=rollback has no effect on this training: {reason}")
    if is_automatic:
        link.warn_once(f"adapters.auto leaves this training as it is: {reason}")
    else:
        link.warn_once(f"this training resumes only from the framework's own checkpoints: {reason}")


class LoopReporter:
    """The part that the callbacks share: steps, phases, metrics, saves and preemption."""

    def __init__(self, link: AgentLink) -> None:
        self._link = link
        self.run = link.rank_context.run if link.rank_context else None
        self._coordinator = agent_coordinator(link.page, link.channel, 0) if link.channel else None
        if self.run:
            shield_loader_workers(self.run.signals)
        self._metrics, self._signals = MetricSampler(link), PreemptionSignals()
        self._leads = False
        self._step = 0
        self._total: int | None = None
        self.pausing = False

    def begin(
        self, step: int, total: int | None, source: str | None, replace_sigterm: bool
    ) -> None:
        """Set `replace_sigterm` if the framework has a SIGTERM handler that does not save."""
        self._leads, self._step, self._total = joined_group().leads, step, total
        if source and self._leads:
            self._link.send(Restored(step, source, by_framework=True))
        self._link.page.set_uses_api()
        self._link.page.set_step(step)
        self._link.page.begin_loop()
        if self.run:
            self._signals.catch(self.run.signals, replace_sigterm)

    def finish_step(self, step: int) -> bool:
        """Record the step, and return whether to save now. Every rank gets the same answer."""
        coordinator, previous = self._coordinator, self._step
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
