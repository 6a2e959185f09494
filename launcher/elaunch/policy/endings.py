"""How a run ends, and how an attempt does that has not failed."""

import signal

from elaunch.policy.attempt import Attempt
from elaunch.policy.node_pool import Node
from elaunch.policy.outbox import Outbox
from elaunch.policy.saving.scheduler import SaveScheduler
from elaunch.protocol import entries
from elaunch.protocol.entries import Ended, Incident
from elaunch.protocol.exit_codes import GAVE_UP, PREEMPTED, ending
from elaunch.protocol.text import count, format_duration

_LAST_CHANCE = 3.0  # to store a snapshot, when the ranks have used up a preemption's grace
_START_AGAIN = "run the same command to start it again"

GONE = ending("preempted", "this node has left the job; run the same command to rejoin it")


def too_few(membership: entries.Membership, waited: float, has_run: bool) -> Ended:
    """Nodes that were lost may be had by a new launch. Those that never came hardly will."""
    reason = f"waited {format_duration(waited)} (nodes.wait) for {membership.waiting}"
    reason += "".join(
        f"; {idle.host} is here, but {idle.reason}" for idle in membership.reasons[:3]
    )
    return ending("preempted" if has_run else "failed", reason)


def unfit(node: Node, has_run: bool) -> Ended:
    """If the job never ran, a new launch on the same node would only come round again."""
    reason = f"{node.ready.host} cannot be used, since {node.problem}"
    return ending("preempted" if has_run else "failed", reason)


def without_ray(server: str, has_others: bool) -> Ended:
    """Where nodes are replaced by a scheduler, a new head is the cure."""
    reason = f"Ray's {server} died; run the same command to go on"
    return Ended("failed", PREEMPTED if has_others else GAVE_UP, reason)


def preemption(
    attempt: Attempt, by: signal.Signals, found: Incident | None, of_all: bool
) -> Incident:
    """Ranks that the scheduler's signal reached before ours are not to blame."""
    summary = f"stopped by {by.name}"
    if not of_all:
        summary = f"{attempt.where(attempt.going)} {next(iter(attempt.going.values()))}"
    evidence = found.evidence if found else ""
    return Incident(attempt.number, "preempted", [], attempt.step() or None, summary, evidence)


def resize(attempt: Attempt) -> Incident:
    return Incident(attempt.number, "resize", [], attempt.step() or None, attempt.resize or "", "")


class Closing:
    """The run is over, but for a snapshot that is being stored."""

    def __init__(
        self,
        ended: Ended,
        save_scheduler: SaveScheduler,
        out: Outbox,
        limit: float,
        grace_ends: float,
        now: float,
    ) -> None:
        self.deadline = min(limit, max(grace_ends, now + _LAST_CHANCE))
        self._ended, self._save_scheduler, self._out = ended, save_scheduler, out
        if step := save_scheduler.flush(now, again=True):
            out.add(entries.Notice(f"storing step {step} from memory"))

    def end_if_possible(self, now: float) -> Ended | None:
        ended, stored, storing = (
            self._ended,
            self._save_scheduler.stored_step,
            self._save_scheduler.uploads.pending,
        )
        if storing and now < self.deadline:
            return None
        if storing:
            self._out.warn_once(f"step {storing[-1][1]} was not stored in time")
        if ended.state not in ("preempted", "interrupted"):
            return ended
        resume = f"{count(stored, 'step')} stored; run the same command to resume"
        reasons = [ended.reason, resume if stored else _START_AGAIN]
        return ending(ended.state, "; ".join(filter(None, reasons)))
