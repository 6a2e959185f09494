"""Handles ranks whose scripts have finished, but whose processes do not exit.

Python waits for threads, executors, exit handlers and joined children. Those that work are left to
finish. Otherwise the wait is interrupted, so that the remaining exit handlers run and files are
flushed, and as a last resort the ranks are killed. Either way the script keeps its success.
"""

import math
from dataclasses import dataclass, replace

from elaunch.policy.attempt import reports_progress
from elaunch.policy.diagnosis.diagnosis import Diagnosis
from elaunch.policy.diagnosis.hang_report import HangReport
from elaunch.policy.diagnosis.work import Effort, WorkTracker
from elaunch.protocol import stacks
from elaunch.protocol.commands import InterruptExit
from elaunch.protocol.diagnostics import RankInspection, ThreadStack
from elaunch.protocol.plan import TimeoutConfig
from elaunch.protocol.text import format_duration, format_ranks

_DEADLOCKED_AFTER = 60.0
_AFTER_INTERRUPT = 5.0  # the wait after an interruption that has had no effect
_INTERRUPTS = 3  # for the threads, for an exit handler, and for a child
_MAX_LINES = 4
_JAX_SHUTDOWN = "jax/_src/distributed.py"  # JAX's shutdown only waits for the other ranks.
_LOCKS = ("/threading.py", "/concurrent/futures/thread.py")
_MONITORS = ("tqdm/_monitor.py",)  # daemon threads that wake no other thread
_ADVICE = (
    "Stop and join the script's threads and child processes before it ends, or start them with "
    "daemon=True."
)


@dataclass(frozen=True)
class ExitDecision:
    notice: str
    interrupt: InterruptExit | None  # None: kill the ranks


def blocked_ranks(report: HangReport) -> list[int]:
    """Returns the ranks that hold up the exit, if every rank's script has finished."""
    live, waits = report.attempt.workers.live_by_rank(), report.blame.waits
    # A thread that waits in a collective still has work. An exit handler's barrier does not count.
    if not all(at.exiting and (at.returned or rank not in waits) for rank, at in live.items()):
        return []
    ranks = sorted(live.keys() - waits.keys())
    return [rank for rank in ranks if not _waits_for_peers(report.inspections.get(rank))] or ranks


def warning(report: HangReport, ranks: list[int], idle: float) -> Diagnosis:
    about_them = replace(report, blame=replace(report.blame, culprits=ranks))
    summary = (
        f"the script has finished, but {report.attempt.describe_ranks(ranks)} did not exit in "
        f"{format_duration(round(idle))}"
    )
    details = _blockers(report, ranks)
    return replace(about_them.suspicion(idle), summary=summary, details=details, advice=(_ADVICE,))


class ExitDeadline:
    def __init__(self, timeouts: TimeoutConfig, work: WorkTracker) -> None:
        self._timeouts, self._work = timeouts, work
        self._interrupts, self._interrupted = 0, -math.inf

    def due(self, report: HangReport, ranks: list[int]) -> float:
        """Returns the time at which to act, unless the ranks work until then."""
        timeouts, work, attempt = self._timeouts, self._work, report.attempt
        live, began = attempt.workers.live_by_rank(), attempt.clock.last_activity
        is_chosen = "step" in timeouts.chosen
        seconds = timeouts.step
        if not is_chosen and not any(reports_progress(live[rank]) for rank in ranks):
            seconds = math.inf  # Its threads may be the whole program, such as a server.
        if all(_is_deadlocked(report.inspections.get(rank)) for rank in ranks):
            seconds = min(seconds, _DEADLOCKED_AFTER)
        if self._interrupts:
            had_effect = began > self._interrupted
            seconds = min(seconds, timeouts.shutdown if had_effect else _AFTER_INTERRUPT)
        began = max(began, self._interrupted, work.last_debugged)
        # A busy loop, or a thread that polls, must not hold the devices for ever either.
        longest = max(began, work.last(Effort.BULK_IO)) + timeouts.collective
        if is_chosen and not any(live[rank].returned or live[rank].uses_api for rank in ranks):
            longest = min(longest, max(began, work.last(Effort.IO)) + seconds)
        worked = max(began, work.last(Effort.COMPUTING))
        return min(worked + seconds, longest) if seconds < math.inf else math.inf

    def act(self, report: HangReport, ranks: list[int], clock: float) -> ExitDecision:
        self._interrupts, self._interrupted = self._interrupts + 1, clock
        attempt, kills = report.attempt, self._interrupts > _INTERRUPTS + 1
        idle = format_duration(round(clock - attempt.clock.last_activity))
        action = "killing it" if kills else "interrupting the wait"
        notice = (
            f"the script has finished, but {attempt.describe_ranks(ranks)} did not exit in {idle}; "
            f"{action}, which does not count as a failure"
        )
        interrupt = InterruptExit(attempt.number, frozenset(ranks), self._interrupts > _INTERRUPTS)
        lines = "\n  ".join([notice, *_blockers(report, ranks)])
        return ExitDecision(lines, None if kills else interrupt)


def _waits_for_peers(inspection: RankInspection | None) -> bool:
    return any(frame.file.endswith(_JAX_SHUTDOWN) for frame in stacks.main_frames(inspection))


def _threads(inspection: RankInspection | None) -> list[ThreadStack]:
    threads = inspection.processes[0].threads if inspection and inspection.processes else ()
    return [t for t in threads if not any(frame.file.endswith(_MONITORS) for frame in t.frames)]


def _is_deadlocked(inspection: RankInspection | None) -> bool:
    """A thread that waits inside a library may be waiting for native code, such as an upload."""
    threads = _threads(inspection)
    return len(threads) > 1 and all(
        thread.blocked and (stacks.is_users(top := thread.frames[0]) or top.file.endswith(_LOCKS))
        for thread in threads
    )


def _blockers(report: HangReport, ranks: list[int]) -> tuple[str, ...]:
    live, by_text = report.attempt.workers.live_by_rank(), dict[str, list[int]]()
    for rank in ranks:
        for text in _describe(report.inspections.get(rank), live[rank].returned):
            by_text.setdefault(text, []).append(rank)
    return tuple(f"{format_ranks(set(r))}: {text}" for text, r in by_text.items())[:_MAX_LINES]


def _describe(inspection: RankInspection | None, threads_have_ended: bool) -> list[str]:
    """Names what the main thread waits for, with the script's own code first."""
    frames, lines = stacks.main_frames(inspection), []
    if not inspection or not frames:
        return ["Python is shutting down, or its stacks cannot be read"]
    if not threads_have_ended:
        # Daemon threads look the same from outside, but they seldom run the script's own code.
        others = _threads(inspection)[1:]
        lines = [
            f"{f'thread {thread.name}' if thread.name else 'a thread'} is in "
            + stacks.place_in(thread.frames)
            for thread in [t for t in others if any(map(stacks.is_users, t.frames))] or others
        ]
    elif not frames[-1].file.endswith("multiprocessing/util.py"):
        lines = [f"an exit handler is in {stacks.place_in(frames)}"]
    children = stacks.child_stacks(inspection)
    return lines + [
        f"a child process is in {stacks.place_in(child)}"
        for child in stacks.users_only(children) or ([] if lines else children)
    ]
