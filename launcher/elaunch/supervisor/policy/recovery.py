"""What follows a failed attempt: a restart, a skipped step, or the end of the run."""

from typing import NamedTuple

import msgspec

from elaunch import entries
from elaunch.causes import HOST_OOM
from elaunch.entries import Entry
from elaunch.exits import ending
from elaunch.plan import Diagnosis, Focus, Restarts
from elaunch.supervisor.policy import repeats
from elaunch.supervisor.policy.attempt import Attempt
from elaunch.supervisor.policy.budget import Budget, got_going
from elaunch.supervisor.policy.case import Case
from elaunch.supervisor.policy.devices import DeviceUse
from elaunch.supervisor.policy.incidents import incident_of


class Setback(NamedTuple):
    """Where and when the last attempt ended."""

    step: int
    time: float


class Recovery:
    def __init__(
        self, restarts: Restarts, diagnosis: Diagnosis, replay: int | None, devices: DeviceUse
    ) -> None:
        self.devices = devices
        self.budget = Budget(restarts)
        self.repeats = repeats.Repeats(restarts)
        self.not_before = 0.0
        self.reason = "the launch"  # for the next attempt
        self.setback: Setback | None = None
        self.after_oom = False  # the last failure was the host's memory running out
        self._diagnosis, self._replay = diagnosis, replay

    def focus(self) -> Focus:
        if self._replay is None:
            return self.repeats.focus()
        return Focus(self.repeats.skipped - {self._replay}, self._replay, check=(self._replay,))

    def after(self, attempt: Attempt, case: Case, good_step: int, now: float) -> list[Entry]:
        """The last entry is `Ended` if there is to be no next attempt."""
        incident = incident_of(attempt, case, self._diagnosis.causes)
        self.reason, self.setback = case.summary, Setback(attempt.step(), attempt.ending_since)
        self.after_oom = HOST_OOM in incident.causes
        if case.exit_code is not None:
            return [incident, entries.Ended("failed", case.exit_code, "a restart would not help")]
        if self._replay is not None:
            incident = msgspec.structs.replace(incident, rows=repeats.rows_of(attempt, case))
            return [incident, ending("failed", f"the replay of step {self._replay}")]
        repeated = self.repeats.note(case, attempt, got_going(attempt, now))
        # A planned restart that stored nothing new could come round for ever, so it is not free.
        if case.kind == "leak" and good_step > attempt.first_step:
            return [incident, self._restarting(0.0, planned=True)]
        if repeated:
            return self._after_repeat(attempt, case, incident)
        delay = self.budget.spend(attempt, now)
        if delay is None:
            return [incident, ending("failed", self.budget.refusal())]
        self.not_before = now + delay
        return [incident, self._restarting(delay)]

    def after_plan(self, attempt: Attempt, incident: entries.Incident) -> list[Entry]:
        """The attempt was ended for a change of its nodes. That costs nothing."""
        self.reason, self.setback = incident.summary, Setback(attempt.step(), attempt.ending_since)
        self.after_oom = False
        return [incident, self._restarting(0.0, planned=True)]

    def _after_repeat(
        self, attempt: Attempt, case: Case, incident: entries.Incident
    ) -> list[Entry]:
        step, failures = case.step, self.repeats.count
        if step is None or not case.in_step:
            return [incident, ending("failed", self.repeats.refusal(None))]
        before, after = self._diagnosis.command
        replay = f"{before} run.replay={step} {after}".rstrip()
        rows = repeats.rows_of(attempt, case)
        evidence = "\n\n".join(filter(None, [incident.evidence, rows]))
        incident = msgspec.structs.replace(incident, evidence=evidence, rows=rows, replay=replay)
        if not self.repeats.skip(step):
            return [incident, ending("failed", self.repeats.refusal(step))]
        self.budget.refund(failures - 1)  # skips have a limit of their own
        return [incident, entries.Skipped(step), self._restarting(0.0, planned=True)]

    def _restarting(self, delay: float, planned: bool = False) -> entries.Restarting:
        return entries.Restarting(self.budget.failures, self.budget.allowed, delay, planned)
