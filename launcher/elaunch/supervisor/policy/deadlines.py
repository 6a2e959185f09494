"""Whether an attempt has stood still for longer than its settings allow."""

from dataclasses import dataclass

from elaunch.events import RESTORING, SAVING, Position, Stage
from elaunch.plan import Timeouts
from elaunch.supervisor.policy.attempt import Attempt, gives_signals


@dataclass(frozen=True)
class Deadline:
    since: float
    seconds: float
    source: str
    needs_waiter: bool = False  # it kills only while some rank waits in a collective

    @property
    def end(self) -> float:
        return self.since + self.seconds


def overrun(attempt: Attempt, timeouts: Timeouts, clock: float) -> Deadline | None:
    live = {position for position, _ in attempt.live()}
    if any(position.stage is Stage.RENDEZVOUS for position in live):
        deadlines = [_rendezvous(attempt, live, timeouts)]
    else:
        stepping = any(position.stepping for position, _ in attempt.positions())
        facts = stepping, any(position.phase == RESTORING for position in live), timeouts
        timed = [(at, d) for at in live if (d := _deadline(attempt, at, *facts))]
        # Ranks that have come to a save are only waiting, as long as others have not.
        working = [deadline for at, deadline in timed if at.phase not in (SAVING, RESTORING)]
        deadlines = working or [deadline for _, deadline in timed]
    # The latest wins: a declared phase also covers the ranks that wait for it.
    last = max(deadlines, key=lambda deadline: (deadline.end, deadline.source), default=None)
    if last is None or clock <= last.end:
        return None
    needs_waiter = all(deadline.needs_waiter for deadline in deadlines)
    return Deadline(last.since, last.seconds, last.source, needs_waiter)


def _deadline(
    attempt: Attempt, at: Position, stepping: bool, is_restoring: bool, timeouts: Timeouts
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
    if not chosen and at.patience > seconds:
        seconds, source = at.patience, "the script's own timeout"
    return Deadline(attempt.active, seconds, source, needs_waiter=not chosen)


def _rendezvous(attempt: Attempt, live: set[Position], timeouts: Timeouts) -> Deadline:
    assert attempt.first_arrival is not None
    own = max(at.timeout for at in live if at.stage is Stage.RENDEZVOUS)
    if own > timeouts.rendezvous and "rendezvous" not in timeouts.chosen:
        return Deadline(attempt.first_arrival, own, "the script's own timeout")
    return Deadline(attempt.first_arrival, timeouts.rendezvous, "timeouts.rendezvous")
