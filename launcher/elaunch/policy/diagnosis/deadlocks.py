"""Recognises a stall in which no rank waits in a collective, but each waits for data or a lock."""

import collections
import re
from dataclasses import replace

from elaunch.policy.diagnosis.diagnosis import UNDECIDED, Diagnosis
from elaunch.policy.diagnosis.hang_report import HangReport
from elaunch.protocol import stacks
from elaunch.protocol.diagnostics import RankInspection
from elaunch.protocol.events import Stage
from elaunch.protocol.text import count

_LOADERS = re.compile(r"/(torch/utils/data|torchdata|grain|tensorflow/python/data)/")
_QUEUES = re.compile(r"/(queue|multiprocessing/(queues|pool))\.py$")
_MAX_PLACES = 2
_ADVICE = (
    "Start at the stacks of the ranks' children and other threads. A worker that is forked while a "
    "thread holds a lock waits for it for ever: try multiprocessing_context='spawn'. If the wait "
    "was healthy, raise timeouts.step."
)


def awaited_by_all(report: HangReport) -> str | None:
    """Says what every rank that still runs its script waits for, if that looks like a deadlock."""
    workers = report.attempt.workers
    running = {r: at for r, at in workers.live_by_rank().items() if not (at.exiting or at.returned)}
    inspections = [report.inspections.get(rank) for rank in running]
    if report.blame.waits or not running:
        return None
    if all(map(_in_loader, inspections)):
        return "its data loader"
    if all(each and each.unresponsive and _is_blocked(each) for each in inspections):
        return "a lock, while it holds the GIL"
    # Before and after training, a script may well wait a long time for other work.
    mid_run = len(running) == report.attempt.world_size and all(
        at.stepping and (at.stage is Stage.LOOP or not at.uses_api) for at in running.values()
    )
    if mid_run and all(_in_loader(each) or _is_blocked(each) for each in inspections):
        return "a queue or a lock"
    return None


def explain(diagnosis: Diagnosis, report: HangReport, awaited: str) -> Diagnosis:
    children = [
        child for each in report.inspections.values() for child in stacks.child_stacks(each)
    ]
    places = collections.Counter(map(stacks.place_in, stacks.users_only(children) or children))
    details = (
        f"no rank waits in a collective: each waits for {awaited}",
        *(
            f"{count(number, 'child worker')} {'is' if number == 1 else 'are'} in {place}"
            for place, number in places.most_common(_MAX_PLACES)
        ),
        *(line for line in diagnosis.details if line != UNDECIDED),
    )
    return replace(diagnosis, details=details, advice=(_ADVICE, *diagnosis.advice[1:]))


def _in_loader(inspection: RankInspection | None) -> bool:
    return any(_LOADERS.search(frame.file) for frame in stacks.main_frames(inspection))


def _is_blocked(inspection: RankInspection | None) -> bool:
    frames = stacks.main_frames(inspection)
    if not (inspection and frames):
        return False
    # JAX waits for its device on a native lock, so a native lock counts only under torch, which
    # is the only framework that reports optimizer steps.
    is_host_lock = frames[0].file.endswith("/threading.py") or inspection.optimizer_steps > 0
    is_main_blocked = is_host_lock and inspection.processes[0].threads[0].blocked
    return is_main_blocked or any(_QUEUES.search(frame.file) for frame in frames)
