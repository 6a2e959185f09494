"""Whether an attempt has stood still for longer than its settings allow."""

import math
from dataclasses import dataclass

from elaunch.policy.attempt import Attempt, gives_signals
from elaunch.protocol.diagnostics import Collective
from elaunch.protocol.events import RESTORING, SAVING, RankStatus, Stage
from elaunch.protocol.plan import TimeoutConfig


@dataclass(frozen=True)
class Deadline:
    since: float
    seconds: float
    source: str
    needs_waiter: bool = False  # it kills only while some rank waits in a collective

    @property
    def end(self) -> float:
        return self.since + self.seconds


def overrun(attempt: Attempt, timeouts: TimeoutConfig, clock: float) -> Deadline | None:
    deadlines = _deadlines(attempt, timeouts)
    # The latest wins: a declared phase also covers the ranks that wait for it.
    last = max(deadlines, key=lambda deadline: (deadline.end, deadline.source), default=None)
    if last is None or clock <= last.end:
        return None
    needs_waiter = all(deadline.needs_waiter for deadline in deadlines)
    return Deadline(last.since, last.seconds, last.source, needs_waiter)


def lifted_overrun(
    attempt: Attempt,
    timeouts: TimeoutConfig,
    waits: dict[int, Collective],
    may_wait_since: dict[int, float],
    clock: float,
) -> Deadline | None:
    """The timeout that elaunch has lifted, once the framework alone would have ended the attempt.

    It yields to what the user asked for: a deadline that was set, a phase, or the API's loop.
    """
    asked = {f"timeouts.{name}" for name in timeouts.chosen}
    if "timeouts.collective" in asked or any(
        not each.needs_waiter or each.source in asked for each in _deadlines(attempt, timeouts)
    ):
        return None
    live = attempt.live_by_rank()
    limits = [(attempt.active, wait.timeout) for wait in waits.values() if wait.timeout]
    # Their group is unknown, so it may be the one to which the script gave a longer timeout.
    limits += [
        (since, max(at.lifted_timeout, at.group_timeout))
        for rank, since in may_wait_since.items()
        if (at := live.get(rank)) and at.lifted_timeout
    ]
    since, seconds = min(limits, key=sum, default=(clock, math.inf))
    passed = clock >= since + seconds
    return Deadline(since, seconds, "the framework's own timeout") if passed else None


def _deadlines(attempt: Attempt, timeouts: TimeoutConfig) -> list[Deadline]:
    live = {position for position, _ in attempt.live()}
    if any(position.stage is Stage.RENDEZVOUS for position in live):
        return [_rendezvous(attempt, live, timeouts)]
    stepping = any(position.stepping for position, _ in attempt.positions())
    facts = stepping, any(position.phase == RESTORING for position in live), timeouts
    timed = [(at, d) for at in live if (d := _deadline(attempt, at, *facts))]
    # Ranks that have come to a save are only waiting, as long as others have not.
    working = [deadline for at, deadline in timed if at.phase not in (SAVING, RESTORING)]
    return working or [deadline for _, deadline in timed]


def _deadline(
    attempt: Attempt, at: RankStatus, stepping: bool, is_restoring: bool, timeouts: TimeoutConfig
) -> Deadline | None:
    """How long the attempt may stand still for this rank's sake."""
    if at.phase in (SAVING, RESTORING):
        return Deadline(attempt.moved, at.timeout, "timeouts.checkpoint")
    if at.phase:
        return Deadline(attempt.moved, at.timeout, f"the deadline of phase {at.phase}")
    if not gives_signals(at):
        return None
    if at.returned:
        return Deadline(attempt.active, timeouts.step, "timeouts.step", needs_waiter=True)
    if at.uses_api:
        # The attempt's first step is not known until rank 0 has restored.
        known = not is_restoring or attempt.first_step > 0
        stepping = known and at.stage is not Stage.JOINED and at.step > attempt.first_step
    name = "step" if stepping and not at.compiling else "first_step"
    seconds, source, chosen = getattr(timeouts, name), f"timeouts.{name}", name in timeouts.chosen
    if at.uses_api:
        in_loop = at.stage in (Stage.JOINED, Stage.LOOP)
        # It could have declared a phase, so a deadline that the user set is for the whole step.
        since = attempt.moved if chosen and in_loop else attempt.active
        return Deadline(since, seconds, source, needs_waiter=not in_loop)
    if not chosen and at.group_timeout > seconds:
        seconds, source = at.group_timeout, "the script's own timeout"
    return Deadline(attempt.active, seconds, source, needs_waiter=not chosen)


def _rendezvous(attempt: Attempt, live: set[RankStatus], timeouts: TimeoutConfig) -> Deadline:
    assert attempt.first_arrival is not None
    own = max(at.timeout for at in live if at.stage is Stage.RENDEZVOUS)
    if own > timeouts.rendezvous and "rendezvous" not in timeouts.chosen:
        return Deadline(attempt.first_arrival, own, "the script's own timeout")
    return Deadline(attempt.first_arrival, timeouts.rendezvous, "timeouts.rendezvous")
