"""Suspect early, kill on evidence. A false kill is worse than a slow one.

- An attempt that stands still for several of its usual pauses is inspected, and then again at
  growing intervals. That alone earns a warning at most.
- It is killed on proof: a rank stays stopped, ranks are in different collectives, a rank that the
  others wait for has ended, or a rank logged a fatal error and did nothing since.
- Otherwise it is killed at its deadline, or when the framework's own timeout would have ended it.
- Nothing is killed without a fresh inspection, and an inspection counts only if the attempt did not
  move while it ran.
- If a rank's own timeout ends the standstill first, the last inspection still names the culprit.
"""

import collections
from dataclasses import dataclass, field

from elaunch.policy.attempt import Attempt, gives_signals
from elaunch.policy.diagnosis import deadlines, exit_blame, hang_blame
from elaunch.policy.diagnosis.diagnosis import Diagnosis
from elaunch.policy.diagnosis.hang_report import HangReport
from elaunch.protocol.commands import Inspect
from elaunch.protocol.diagnostics import XLA_WAITING, Cause, LogMatch
from elaunch.protocol.events import RESTORING, SAVING, InspectionReport, Stage
from elaunch.protocol.plan import TimeoutConfig
from elaunch.protocol.text import format_duration

SUSPECT_AFTER = 10.0
FROZEN_AFTER = 10.0
_USUAL_PAUSES, _PAUSES_KEPT = 3, 40
_LONGEST_BETWEEN_LOOKS = 300.0
_FAILING = 2.0  # a collective that fails looks like progress for a moment


@dataclass(frozen=True)
class HangDecision:
    kill: Diagnosis | None = None
    warning: Diagnosis | None = None
    overview: str | None = None  # if stacks were wanted


@dataclass
class _Inquiry:
    waiting: set[int]  # nodes
    active: float  # the attempt's, when it began
    triggers: set[str]
    wanted: bool
    inspections: hang_blame.Findings = field(default_factory=dict)


@dataclass
class _Standstill:
    """One in which ranks were found waiting for a culprit."""

    stall: HangReport
    began: float
    ended: float | None = None


class HangDetector:
    def __init__(
        self, attempt: Attempt, timeouts: TimeoutConfig, causes: tuple[Cause, ...]
    ) -> None:
        self._attempt, self._timeouts = attempt, timeouts
        self._causes = {cause.name: cause for cause in causes}
        self._pauses: collections.deque[float] = collections.deque(maxlen=_PAUSES_KEPT)
        self._stopped_since: dict[int, float] = {}
        self._log_matches_since: dict[LogMatch, float] = {}
        self._rounds = 0
        self._inquiry: _Inquiry | None = None
        self._wanted: bool | None = None  # with native frames or without
        self._blamed: _Standstill | None = None
        # Of the current standstill:
        self._active = attempt.active
        self._stepping = False
        self._next_look = 0.0
        self._may_wait_since: dict[int, float] | None = None  # by rank; None before any inspection
        self._handled: set[str] = set()
        self._warned: dict[tuple[str, tuple[int, ...]], float] = {}

    @property
    def usual_pause(self) -> float:
        return max(self._pauses, default=0.0)

    def want_stacks(self, native: bool) -> None:
        self._wanted = native or bool(self._wanted)

    def drop_inquiry(self) -> None:
        """A node that it waits for is gone."""
        if self._inquiry and self._inquiry.wanted:
            self.want_stacks(native=False)
        self._inquiry = None

    def explain_timeout(self, rank: int, line: str, clock: float) -> Diagnosis | None:
        """The hang that made this rank's wait time out, if an inspection has seen it."""
        self._follow(clock)
        if self._blamed is None:
            return None
        idle = (self._blamed.ended or clock) - self._blamed.began
        return self._blamed.stall.timed_out(idle, rank, line)

    def tick(self, clock: float) -> Inspect | None:
        self._follow(clock)
        if self._inquiry:
            return None
        triggers = self._triggers(clock) - self._handled
        idle = clock - self._active
        if idle >= max(self._patience(), self._next_look) and self._has_signals():
            self._next_look = idle + min(idle, _LONGEST_BETWEEN_LOOKS)
        elif not triggers and self._wanted is None:
            return None
        native, self._wanted = self._wanted, None
        self._inquiry = _Inquiry(
            set(self._attempt.agreement.nodes), self._active, triggers, wanted=native is not None
        )
        self._rounds += 1
        return Inspect(self._attempt.number, self._rounds, bool(native))

    def hear(self, inspected: InspectionReport, clock: float) -> HangDecision:
        inquiry = self._inquiry
        if inquiry is None or inspected.round != self._rounds:
            return HangDecision()
        inquiry.waiting.discard(inspected.node)
        inquiry.inspections |= {inspection.rank: inspection for inspection in inspected.inspections}
        if inquiry.waiting:
            return HangDecision()
        self._inquiry = None
        self._follow(clock)
        self._handled |= inquiry.triggers
        found = hang_blame.blame(self._attempt, inquiry.inspections)
        stall = HangReport(self._attempt, inquiry.inspections, found, self._causes)
        overview = stall.overview() if inquiry.wanted else None
        idle = clock - self._active if inquiry.active == self._active else 0.0
        if idle:
            self._note_unseen_waits(inquiry.inspections, clock)
        # NCCL aborts some time after its timeout, and meanwhile that rank seems not to wait.
        if idle and not exit_blame.has_logged_timeout(self._attempt):
            is_blamed = found.culprits and found.waits and not stall.at_rendezvous
            self._blamed = _Standstill(stall, self._active) if is_blamed else None
        if idle >= self._patience() and (proven := self._proof(stall)):
            return HangDecision(proven, overview=overview)
        if slow := self._slowness(stall, clock, still=idle > 0):
            if self._timeouts.on_expiry == "kill":
                return HangDecision(slow, overview=overview)
            return HangDecision(warning=slow if inquiry.triggers else None, overview=overview)
        return HangDecision(warning=self._suspicion(stall, idle), overview=overview)

    def _follow(self, clock: float) -> None:
        attempt = self._attempt
        if attempt.active != self._active:
            if self._blamed:
                self._blamed.ended = self._blamed.ended or attempt.active
                if attempt.active - self._blamed.ended > _FAILING:
                    self._blamed = None
            if self._stepping:
                self._pauses.append(attempt.active - self._active)
            self._active, self._next_look, self._may_wait_since = attempt.active, 0.0, None
            self._stepping = any(at.stepping and not at.compiling for at, _ in attempt.live())
        stopped = (rank for at, ranks in attempt.live() if at.stopped for rank in ranks)
        self._stopped_since = {rank: self._stopped_since.get(rank, clock) for rank in stopped}
        self._log_matches_since = {
            log_match: self._log_matches_since.get(log_match, clock)
            for log_match in attempt.log_matches()
        }
        if self._handled:
            self._handled &= self._triggers(clock)

    def _note_unseen_waits(self, inspections: hang_blame.Findings, clock: float) -> None:
        """Such a wait shows no start, so it counts from when inspections began to find it."""
        known = self._may_wait_since
        self._may_wait_since = {
            rank: self._active if known is None else known.get(rank, clock)
            for rank in hang_blame.may_wait_unseen(self._attempt, inspections)
        }

    def _patience(self) -> float:
        return max(SUSPECT_AFTER, _USUAL_PAUSES * self.usual_pause)

    def _has_signals(self) -> bool:
        return any(gives_signals(at) for at, _ in self._attempt.live())

    def _triggers(self, clock: float) -> set[str]:
        reasons = {
            "frozen": self._frozen(clock),
            "stuck": self._stuck(clock),
            "deadline": deadlines.overrun(self._attempt, self._timeouts, clock),
            "lifted": any(
                0 < at.lifted_timeout <= clock - self._active for at, _ in self._attempt.live()
            ),
        }
        return {name for name, holds in reasons.items() if holds}

    def _frozen(self, clock: float) -> list[int]:
        return sorted(
            r for r, since in self._stopped_since.items() if clock - since >= FROZEN_AFTER
        )

    def _stuck(self, clock: float) -> list[LogMatch]:
        """XLA has warned, and no compile or declared phase on any rank explains the wait."""
        stuck = []
        for log_match, since in self._log_matches_since.items():
            waited = clock - max(since, self._active)
            if (
                self._causes[log_match.cause].kind == "rendezvous"
                and waited >= self._timeouts.stuck
            ):
                live = self._attempt.live_by_rank()
                busy = any(
                    at.compiling or (at.phase and r != log_match.rank) for r, at in live.items()
                )
                if log_match.rank in live and gives_signals(live[log_match.rank]) and not busy:
                    stuck.append(log_match)
        return stuck

    def _warned_of_stuck(self) -> bool:
        names = {log_match.cause for log_match in self._log_matches_since}
        return any(name == XLA_WAITING or self._causes[name].kind == "rendezvous" for name in names)

    def _fatal(self, stall: HangReport, doubted_too: bool) -> LogMatch | None:
        """A rank that only waits for a slow one has not stopped, whatever it logged."""
        live, found = self._attempt.live_by_rank(), stall.blame
        for log_match in self._attempt.log_matches(
            passed_too=doubted_too and self._warned_of_stuck()
        ):
            at = live.get(log_match.rank)
            halted = at is not None and gives_signals(at) and not (at.compiling or at.returned)
            fatal = self._causes[log_match.cause].fatal and (doubted_too or not log_match.doubted)
            if fatal and halted and (not found.awaited or log_match.rank in found.culprits):
                return log_match
        return None

    def _proof(self, stall: HangReport, late: bool = False) -> Diagnosis | None:
        """Once the attempt is `late`, and to be killed anyway, less than proof names the cause."""
        if log_match := self._fatal(stall, doubted_too=late):
            return stall.logged(log_match, "then stopped")
        if found := hang_blame.mismatch(stall.blame.waits):
            return stall.desync(*found)
        if hang_blame.left_too_soon(self._attempt, stall.inspections, stall.blame) or (
            late and stall.blame.gone
        ):
            return stall.desertion()
        return None

    def _slowness(self, stall: HangReport, clock: float, still: bool) -> Diagnosis | None:
        if frozen := self._frozen(clock):
            return stall.frozen(frozen, FROZEN_AFTER)
        # A device's thread is also late if it waits for another host, which may only be slow.
        found = stall.blame
        for log_match in self._stuck(clock):
            if not found.awaited or log_match.rank in found.culprits:
                then = f"for {format_duration(self._timeouts.stuck)} (timeouts.stuck) stood still"
                return self._proof(stall, late=True) or stall.logged(log_match, then)
        overrun = deadlines.overrun(self._attempt, self._timeouts, clock)
        if overrun is None or (overrun.needs_waiter and not (still and stall.blame.waits)):
            waits = stall.blame.waits, self._may_wait_since or {}
            overrun = deadlines.lifted_overrun(self._attempt, self._timeouts, *waits, clock)
            if overrun is None or not still:
                return None
        return (self._proof(stall, late=True) if still else None) or stall.overrun(overrun)

    def _suspicion(self, stall: HangReport, idle: float) -> Diagnosis | None:
        live = [at for at, _ in self._attempt.live() if not at.returned]
        explained = any(at.compiling or at.phase not in ("", SAVING, RESTORING) for at in live)
        explained |= bool(live) and all(at.phase for at in live)
        mid_run = not self._attempt.quitters() and all(
            at.stepping and (at.stage is Stage.LOOP or not at.uses_api) for at in live
        )
        if (
            idle < self._patience()
            or explained
            or not (stall.blame.awaited or stall.at_rendezvous or mid_run)
        ):
            return None
        case = stall.suspicion(idle)
        # A pause that comes back, such as an evaluation, is news again only if it is much longer.
        key = (case.kind, tuple(case.culprits))
        if idle < _USUAL_PAUSES * self._warned.get(key, 0.0):
            return None
        self._warned[key] = idle
        return case
