"""What follows a failed attempt: a restart, a skipped step, or the end of the run."""

from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from elaunch.policy.attempt import Attempt
from elaunch.policy.devices import DeviceUse
from elaunch.policy.diagnosis.diagnosis import Diagnosis
from elaunch.policy.diagnosis.incidents import incident_of
from elaunch.protocol import entries
from elaunch.protocol.diagnostics import HOST_OOM
from elaunch.protocol.entries import Entry
from elaunch.protocol.events import Stage
from elaunch.protocol.exit_codes import ending
from elaunch.protocol.plan import LogConfig, RestartConfig, RetryPlan
from elaunch.protocol.text import count, format_ranks

API_RESTARTS = 10
FIRST_BACKOFF = 0.5
MAX_BACKOFF = 5.0
_SETTLED_AFTER = 30.0  # a script that shows no progress has got going once it lasts this long


@dataclass
class RestartBudget:
    settings: RestartConfig
    resumes_itself: bool = False
    failures: int = 0  # since the count was last reset
    false_starts: int = 0  # in a row

    @property
    def allowed(self) -> int:
        if self.settings.max is not None:
            return self.settings.max
        return API_RESTARTS if self.resumes_itself else 0

    @property
    def may_restart(self) -> bool:
        """For a reason that is no failure."""
        return self.resumes_itself or self.allowed > 0

    def spend(self, attempt: Attempt, now: float) -> float | None:
        """Count a failure. Returns the pause before the restart, or None if there is to be none."""
        self.failures += 1
        self.false_starts = 0 if got_going(attempt, now) else self.false_starts + 1
        if self.failures > self.allowed:
            return None
        if not self.false_starts:
            return 0.0
        return float(min(FIRST_BACKOFF * 2 ** min(self.false_starts - 1, 10), MAX_BACKOFF))

    def refund(self, failures: int) -> None:
        self.failures = max(0, self.failures - failures)

    def reward(self, attempt: Attempt, now: float) -> None:
        """The attempt has stored a step that the run had never stored."""
        since = attempt.stepping_since
        if since is not None and now - since >= self.settings.reset_after:
            self.failures = 0

    def refusal(self) -> str:
        if self.settings.max is None and not self.resumes_itself:
            return (
                "not restarted, since a script that does not resume itself would overwrite its own "
                "work. If it does resume, ask for restarts with restart.max=10"
            )
        return f"gave up after {count(self.failures, 'failure')} (restart.max={self.allowed})"


def got_going(attempt: Attempt, now: float) -> bool:
    positions = [position for position, _ in attempt.positions()]
    if any(position.uses_api for position in positions):
        return attempt.step() > attempt.first_step
    joined = bool(positions) and all(position.stage >= Stage.JOINED for position in positions)
    stepping = any(position.stepping for position in positions)
    return joined or stepping or now - attempt.started >= _SETTLED_AFTER


TIMES = 3
_NOT_THE_STEPS_FAULT = ("node-lost", "leak", "storage")
_MOST_RANKS = 64


class RepeatTracker:
    def __init__(self, settings: RestartConfig) -> None:
        self.count = 0
        self.skipped = settings.skipped
        self._max_skips = settings.max_skips if settings.on_repeat == "skip" else None
        self._last: tuple[Diagnosis, int] | None = None  # with the steps that were finished

    def note(self, case: Diagnosis, attempt: Attempt, got_going: bool) -> bool:
        """Whether this failure is one too many."""
        uses_api = any(position.uses_api for position, _ in attempt.positions())
        # An unchanged script's step is unknown, so once it runs, no two failures are known alike.
        if case.kind in _NOT_THE_STEPS_FAULT or (got_going and not uses_api):
            self.count, self._last = 0, None
            return False
        same = self._last is not None and _same(self._last, (case, attempt.step()))
        narrowing = self._last is not None and self._last[0].suspects != case.suspects
        self.count, self._last = self.count + 1 if same else 1, (case, attempt.step())
        return self.count >= TIMES and not narrowing

    def allow_one_more(self) -> None:
        """The next attempt will run on other nodes."""
        self.count = min(self.count, TIMES - 2)

    def skip(self, step: int) -> bool:
        if step in self.skipped or len(self.skipped) >= (self._max_skips or 0):
            return False
        self.skipped |= {step}
        self.count, self._last = 0, None
        return True

    def refusal(self, step: int | None) -> str:
        if step is None:
            return f"the same failure {self.count} times running; a restart would not help"
        text = f"the same failure at step {step}, {self.count} times running"
        if self._max_skips is None:
            return f"{text}; restart.on_repeat=skip would pass over that step"
        return f"{text}, and no more steps may be skipped (restart.max_skips={self._max_skips})"

    def retry_plan(self) -> RetryPlan:
        if self._last is None:
            return RetryPlan(self.skipped)
        case = self._last[0]
        return RetryPlan(self.skipped, case.step, self.count >= TIMES - 1, case.probes)


def rows_of(attempt: Attempt, case: Diagnosis) -> str | None:
    """A line for each rank, the culprits first."""
    drawn = [(rank, drew) for (rank, _), drew in attempt.drew.items() if drew.step == case.step]
    drawn.sort(key=lambda each: (each[0] not in case.culprits, each[0]))
    lines = [
        f"{format_ranks([rank])} had rows {', '.join(map(str, drew.rows))} (of {drew.size})"
        for rank, drew in drawn[:_MOST_RANKS]
    ]
    return "\n".join(lines) or None


def _same(before: tuple[Diagnosis, int], now: tuple[Diagnosis, int]) -> bool:
    (old, old_finished), (new, new_finished) = before, now
    if (old.kind, old.signature) != (new.kind, new.signature):
        return False
    if new.step is None:
        return old.step is None and old_finished == new_finished
    return new.step == old.step or bool(
        old.suspects and old.suspects[0] <= new.step <= old.suspects[1]
    )


class LastFailure(NamedTuple):
    """Where and when the last attempt ended."""

    step: int
    time: float


class RestartPolicy:
    def __init__(
        self,
        restarts: RestartConfig,
        logs: LogConfig,
        command: tuple[str, str],
        replay: int | None,
        devices: DeviceUse,
    ) -> None:
        self.devices = devices
        self.budget = RestartBudget(restarts)
        self.repeats = RepeatTracker(restarts)
        self.not_before = 0.0
        self.reason = "the launch"  # for the next attempt
        self.setback: LastFailure | None = None
        self.after_oom = False  # the last failure was the host's memory running out
        self._logs, self._command, self._replay = logs, command, replay

    def retry_plan(self) -> RetryPlan:
        if self._replay is None:
            return self.repeats.retry_plan()
        return RetryPlan(self.repeats.skipped - {self._replay}, self._replay, check=(self._replay,))

    def after(self, attempt: Attempt, case: Diagnosis, good_step: int, now: float) -> list[Entry]:
        """The last entry is `Ended` if there is to be no next attempt."""
        incident = incident_of(attempt, case, self._logs.causes)
        self.reason, self.setback = case.summary, LastFailure(attempt.step(), attempt.ending_since)
        self.after_oom = HOST_OOM in incident.causes
        if case.exit_code is not None:
            return [incident, entries.Ended("failed", case.exit_code, "a restart would not help")]
        if self._replay is not None:
            incident = msgspec.structs.replace(incident, rows=rows_of(attempt, case))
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
        self.reason, self.setback = (
            incident.summary,
            LastFailure(attempt.step(), attempt.ending_since),
        )
        self.after_oom = False
        return [incident, self._restarting(0.0, planned=True)]

    def _after_repeat(
        self, attempt: Attempt, case: Diagnosis, incident: entries.Incident
    ) -> list[Entry]:
        step, failures = case.step, self.repeats.count
        if step is None or not case.in_step:
            return [incident, ending("failed", self.repeats.refusal(None))]
        before, after = self._command
        replay = f"{before} run.replay={step} {after}".rstrip()
        rows = rows_of(attempt, case)
        evidence = "\n\n".join(filter(None, [incident.evidence, rows]))
        incident = msgspec.structs.replace(incident, evidence=evidence, rows=rows, replay=replay)
        if not self.repeats.skip(step):
            return [incident, ending("failed", self.repeats.refusal(step))]
        self.budget.refund(failures - 1)  # skips have a limit of their own
        return [incident, entries.StepSkipped(step), self._restarting(0.0, planned=True)]

    def _restarting(self, delay: float, planned: bool = False) -> entries.Restarting:
        return entries.Restarting(self.budget.failures, self.budget.allowed, delay, planned)
