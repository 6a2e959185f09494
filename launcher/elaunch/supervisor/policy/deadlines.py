"""Whether an attempt has waited longer than its settings allow."""

from elaunch.entries import Incident
from elaunch.events import RESTORING, SAVING, Position, Stage
from elaunch.plan import Timeouts
from elaunch.supervisor.policy.attempt import Attempt, phase_of, step_of
from elaunch.text import format_duration, format_ranks


def overrun(attempt: Attempt, timeouts: Timeouts, now: float) -> Incident | None:
    live = list(attempt.live())
    if any(position.stage is Stage.RENDEZVOUS for position, _ in live):
        return _stuck_rendezvous(attempt, live, timeouts, now)
    timed = [(limit, at, ranks) for at, ranks in live if (limit := _limit(attempt, at, timeouts))]
    # Ranks that have come to a save are only waiting, as long as others have not.
    timed = [each for each in timed if each[1].phase not in (SAVING, RESTORING)] or timed
    if not timed:
        return None
    # The longest wins: a declared phase also covers the ranks that wait for it.
    seconds, source = max(limit for limit, _, _ in timed)
    if now - attempt.moved <= seconds:
        return None
    in_phase = [rank for _, at, ranks in timed if at.phase for rank in ranks]
    late = in_phase or attempt.deserters() or [rank for _, _, ranks in timed for rank in ranks]
    culprits = sorted(late) if len(late) < attempt.world_size or attempt.world_size == 1 else []
    who = f"{format_ranks(culprits)} made no" if culprits else "no rank made"
    summary = f"{who} progress for {format_duration(seconds)} ({source})"
    steps = [step for position, _ in live if (step := step_of(position)) is not None]
    return Incident(
        attempt.number, "hang", culprits, min(steps, default=None), summary, _where(live)
    )


def _limit(attempt: Attempt, position: Position, timeouts: Timeouts) -> tuple[float, str] | None:
    """How long the attempt may stand still for this rank's sake, and who says so."""
    if position.phase in (SAVING, RESTORING):
        return position.timeout, "timeouts.checkpoint"
    if position.phase:
        return position.timeout, f"the deadline of phase {position.phase}"
    if not position.uses_api or position.stage not in (Stage.JOINED, Stage.LOOP):
        return None
    if position.step <= attempt.first_step or position.stage is Stage.JOINED:
        return timeouts.first_step, "timeouts.first_step"
    return timeouts.step, "timeouts.step"


def _stuck_rendezvous(
    attempt: Attempt, live: list[tuple[Position, list[int]]], timeouts: Timeouts, now: float
) -> Incident | None:
    # A script that asked for a longer wait gets it.
    limit = max(timeouts.rendezvous, *(position.timeout for position, _ in live))
    if attempt.first_arrival is None or now - attempt.first_arrival <= limit:
        return None
    arrived = {
        r for at, ranks in attempt.positions() if at.stage >= Stage.RENDEZVOUS for r in ranks
    }
    absent = sorted(set(range(attempt.world_size)) - arrived)
    who = f"{format_ranks(absent)} never came" if absent else "all ranks came but could not connect"
    summary = f"{who}: the rendezvous is stuck after {format_duration(limit)} (timeouts.rendezvous)"
    return Incident(attempt.number, "rendezvous", absent, None, summary, _where(live))


def _where(live: list[tuple[Position, list[int]]]) -> str:
    places: dict[str, list[int]] = {}
    for position, ranks in live:
        step = step_of(position)
        place = phase_of(position) + ("" if step is None else f", at step {step}")
        places.setdefault(place, []).extend(ranks)
    return "\n".join(f"{format_ranks(ranks)}: {place}" for place, ranks in places.items())
