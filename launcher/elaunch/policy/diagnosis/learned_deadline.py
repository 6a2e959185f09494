"""Ends an idle stall long before timeouts.step, if the job resumes exactly.

A wrong guess costs such a job only a restart, which does not count as a failure. Early restarts
cannot repeat for ever: each place in the code gets one, and each needs a later step than the last.
"""

from dataclasses import dataclass, field, replace

from elaunch.policy.attempt import Attempt
from elaunch.policy.diagnosis.deadlines import Deadline
from elaunch.policy.diagnosis.diagnosis import Diagnosis
from elaunch.policy.diagnosis.hang_report import HangReport
from elaunch.protocol import stacks
from elaunch.protocol.events import RESTORING, SAVING, Stage
from elaunch.protocol.plan import TimeoutConfig
from elaunch.protocol.text import format_duration

_SHORTEST = 60.0
_PAUSE_FACTOR = 5
_ADVICE = (
    "Start at the top of the culprit's stack, and at those of its children. If the pause was "
    "healthy, declare it with job.phase. Setting timeouts.step turns the learned deadline off."
)


@dataclass
class StallHistory:
    """What a launch's attempts have shown about its pauses."""

    longest_pause: float = 0.0  # of the stalls that ended by themselves
    places: set[str] = field(default_factory=set)  # of the stalls that were ended early
    step: int = -1  # of the last stall that was ended early


def has_own_deadline(attempt: Attempt) -> bool:
    """Whether a compile, a declared phase or a save explains a pause that begins now."""
    live = [at for at, _ in attempt.workers.live() if not at.returned]
    declared = any(at.compiling or at.phase not in ("", SAVING, RESTORING) for at in live)
    return declared or (bool(live) and all(at.phase for at in live))


def find(
    report: HangReport,
    timeouts: TimeoutConfig,
    history: StallHistory,
    idle_since: float,
    good_step: int,
) -> Deadline | None:
    """Returns the learned deadline of a stall whose ranks are idle, if it has one."""
    attempt, found = report.attempt, report.blame
    workers, live = attempt.workers, attempt.workers.live_by_rank()
    commits = good_step or workers.metrics.step
    in_step = all(
        at.stage is Stage.LOOP and at.step > workers.first_step and not at.phase
        for rank, at in live.items()
        if rank not in found.waits
    )
    if (
        "step" in timeouts.chosen
        or timeouts.on_expiry != "kill"
        or not (commits and in_step)
        or (found.waits and not found.awaited)
        or workers.exits
        or has_own_deadline(attempt)
        or workers.step() <= history.step
        or not history.places.isdisjoint(_places(report))
    ):
        return None
    # Without a recent snapshot, waiting is cheaper than the steps that a restart would lose.
    times = workers.times
    step_seconds = times.rest / (times.steps - 1) if times and times.steps > 1 else 0.0
    lost = (workers.step() - good_step) * step_seconds
    seconds = max(_SHORTEST, _PAUSE_FACTOR * history.longest_pause, lost)
    return Deadline(idle_since, round(seconds), "the learned deadline")


def end_early(report: HangReport, deadline: Deadline, history: StallHistory) -> Diagnosis:
    history.places |= _places(report)
    history.step = report.attempt.workers.step()
    diagnosis, longest = report.past_deadline(deadline), round(history.longest_pause, 1)
    details = (
        *diagnosis.details,
        "no CPU, no I/O and the same stack in all that time; the longest pause before was "
        f"{format_duration(longest)}",
        "another stall at this place will get the whole of timeouts.step",
    )
    return replace(diagnosis, details=details, advice=(_ADVICE,), early=True)


def _places(report: HangReport) -> set[str]:
    inspections = report.inspections.items()
    return {stacks.place_of(each) for rank, each in inspections if rank not in report.blame.waits}
