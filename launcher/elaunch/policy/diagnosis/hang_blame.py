"""Finds the culprits of a stall from an inspection: which ranks wait, and for which others."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

from elaunch.policy.attempt import Attempt
from elaunch.policy.diagnosis import exit_blame, wait_graph
from elaunch.policy.diagnosis.rank_differences import minority
from elaunch.protocol import stacks
from elaunch.protocol.diagnostics import XLA_WAITING, Collective, FrameTag, RankInspection
from elaunch.protocol.events import RESTORING, SAVING, RankStatus, Stage

Inspections: TypeAlias = dict[int, RankInspection]  # by rank

_TORCH_GROUPS, _JAX_GROUP = "torch/distributed/distributed_c10d.py", "jax/_src/distributed.py"
_BLOCKING = re.compile(r"barrier|_new_process_group_helper")  # The flight recorder misses these.
# These calls return at once, unless NCCL has yet to make or connect a communicator.
_ENQUEUES = re.compile(r"(?!.*object)(i?send|i?recv|broadcast|(all_|reduce|gather|scatter)\w*)")
_RENDEZVOUS = Collective("the rendezvous", "", 0)
_XLA_SET_UP = Collective("XLA's set-up of a collective", "", 0)
_GPU_BEHIND = "its GPU has not started its collective, so an earlier kernel has not finished"
_COMPLETE = "every member of its group is in that collective, so check the links between them"


@dataclass(frozen=True)
class HangBlame:
    culprits: list[int]  # empty if the evidence does not decide
    waits: dict[int, Collective]  # by rank
    awaited: bool = False  # The other ranks are waiting for the culprits.
    gone: bool = False  # The culprits are awaited, and their scripts have ended.
    reason: str = ""  # why a culprit that is not awaited was chosen
    cycle: tuple[int, ...] = ()  # Each rank waits for the next, and the last for the first.
    raised: tuple[int, ...] = ()  # These ranks wait while an exception of their own is unwinding.


def blame(attempt: Attempt, inspections: Inspections) -> HangBlame:
    live = attempt.workers.live_by_rank()
    impaired = [rank for rank in live if _process_state(inspections.get(rank))]
    all_saving = all(at.phase in (SAVING, RESTORING) for at in live.values())
    all_saving &= not any(
        each.status.stage is Stage.LEFT_LOOP for each in attempt.workers.exits.values()
    )
    waits = {
        rank: wait
        for rank, at in live.items()
        if rank not in impaired and (wait := _wait_of(at, inspections.get(rank), all_saving))
    }
    for match in attempt.workers.log_matches():
        if match.cause == XLA_WAITING and match.rank in live and match.rank not in impaired:
            waits.setdefault(match.rank, _XLA_SET_UP)
    # A rank that has only posted a receive may be stuck anywhere.
    waits = {rank: wait for rank, wait in waits.items() if not wait.background} or waits
    needed = wait_graph.chain_ends(waits, attempt.world_size)
    raised = _unwinding(inspections, waits)
    ended = {
        r
        for r in attempt.workers.ended_cleanly()
        if r not in live or _is_done(live[r], inspections.get(r))
    }
    if behind := sorted(needed - ended):
        culprits = sorted(set(impaired) & needed) or behind
        return HangBlame(culprits, waits, awaited=True, raised=raised)
    if raised and not impaired:
        return HangBlame(list(raised), waits, raised=raised)
    if needed:
        return HangBlame(sorted(needed), waits, awaited=True, gone=True)
    working = {rank: at for rank, at in live.items() if rank not in ended}
    if found := _first_selective(attempt, waits, _strong_suspects(working, waits, impaired)):
        return found
    if cycle := wait_graph.find_cycle(waits, attempt.world_size):
        return HangBlame(sorted(cycle), waits, cycle=tuple(cycle))
    weak = _weak_suspects(attempt, inspections, working, waits)
    return _first_selective(attempt, waits, weak) or HangBlame([], waits)


def exited_too_early(attempt: Attempt, inspections: Inspections, found: HangBlame) -> bool:
    """Whether an ended culprit missed a collective. It may instead have done its part of one."""
    counts = {rank: inspection.collectives for rank, inspection in inspections.items()}
    counts |= {rank: exited.collectives for rank, exited in attempt.workers.exits.items()}
    most = max((max(counts.get(r, 0), wait.number) for r, wait in found.waits.items()), default=0)
    unjoined = _RENDEZVOUS in found.waits.values()
    behind = any(counts.get(rank, 0) < most for rank in found.culprits)
    return found.gone and (unjoined or behind or _left_before_save(attempt))


def may_wait_unseen(attempt: Attempt, inspections: Inspections) -> list[int]:
    """Returns the ranks that may be in a collective that their probe cannot see."""
    return [
        rank
        for rank, at in attempt.workers.live_by_rank().items()
        if (inspection := inspections.get(rank))
        and not inspection.waits_in
        and (at.blind or inspection.unresponsive or _blocked_enqueue(inspection))
    ]


def _left_before_save(attempt: Attempt) -> bool:
    statuses = [at for at, _ in attempt.workers.statuses()]
    saved = max((at.step for at in statuses if at.phase == SAVING), default=0)
    return any(at.stage is Stage.LEFT_LOOP and at.step < saved for at in statuses)


def _unwinding(inspections: Inspections, waits: dict[int, Collective]) -> tuple[int, ...]:
    """An exception that every rank is handling, or that a peer has caused, singles out no rank."""
    errors = {
        rank: error
        for rank, inspection in inspections.items()
        if (error := inspection.exception) and not exit_blame.blames_a_peer(error.summary)
    }
    if len(errors) == len(inspections) and len({each.summary for each in errors.values()}) == 1:
        return ()
    return tuple(rank for rank in sorted(errors) if rank in waits or _is_leaving(inspections[rank]))


def _is_leaving(inspection: RankInspection) -> bool:
    return any(
        frame.function == "destroy_process_group" for frame in stacks.main_frames(inspection)
    )


def _first_selective(
    attempt: Attempt, waits: dict[int, Collective], tests: Iterable[tuple[str, list[int]]]
) -> HangBlame | None:
    for reason, suspects in tests:
        if suspects and (len(suspects) < attempt.world_size or attempt.world_size == 1):
            return HangBlame(sorted(suspects), waits, reason=reason)
    return None


def _strong_suspects(
    working: dict[int, RankStatus], waits: dict[int, Collective], impaired: list[int]
) -> Iterable[tuple[str, list[int]]]:
    """Yields reasons and suspects, the strongest first, for when no rank or every rank waits."""
    yield "", impaired
    if not all(wait.queued for wait in waits.values()):
        yield _GPU_BEHIND, [rank for rank, wait in waits.items() if wait.queued]
    yield "", [rank for rank, at in working.items() if at.phase not in ("", SAVING, RESTORING)]


def _weak_suspects(
    attempt: Attempt,
    inspections: Inspections,
    working: dict[int, RankStatus],
    waits: dict[int, Collective],
) -> Iterable[tuple[str, list[int]]]:
    """Yields more reasons and suspects. These count only if the waits form no cycle."""
    if len({wait.group for wait in waits.values()}) == 1:
        yield "it is in an earlier collective", _lowest({r: w.number for r, w in waits.items()})
    yield _COMPLETE, wait_graph.in_complete_collectives(waits, attempt.world_size)
    yield "it is at an earlier step", _lowest({rank: at.step for rank, at in working.items()})
    yield "", list(working) if not waits else []
    errors = [
        match
        for match in attempt.workers.log_matches()
        if not match.doubted and match.cause != XLA_WAITING
    ]
    yield "it logged an error", sorted({match.rank for match in errors})
    yield "it compiled another program", attempt.workers.differences.odd_programs()
    places: dict[str, list[int]] = {}
    for rank in working:
        places.setdefault(stacks.place_of(inspections.get(rank)), []).append(rank)
    yield "its stack differs from most", minority(places.values())
    yield "", list(working)


def _is_done(at: RankStatus, inspection: RankInspection | None) -> bool:
    """A script that has ended may still work in an exit handler, but JAX's handler only waits."""
    return at.done or any(
        frame.file.endswith(_JAX_GROUP) for frame in stacks.main_frames(inspection)
    )


def _lowest(values: dict[int, int]) -> list[int]:
    low, high = min(values.values(), default=0), max(values.values(), default=0)
    return [rank for rank, value in values.items() if value == low < high]


def _process_state(inspection: RankInspection | None) -> str:
    return inspection.processes[0].state if inspection and inspection.processes else ""


def _wait_of(
    at: RankStatus, inspection: RankInspection | None, all_saving: bool
) -> Collective | None:
    if at.stage is Stage.RENDEZVOUS:
        return _RENDEZVOUS
    if inspection and inspection.waits_in:
        return inspection.waits_in
    top, caller = [*stacks.main_frames(inspection), None, None][:2]
    on_kv_store = top is not None and top.tag is FrameTag.KV_STORE
    if on_kv_store or (at.phase in (SAVING, RESTORING) and not all_saving):
        return Collective("a restore" if at.phase == RESTORING else "a save", "", 0)
    in_work = top is not None and top.tag is FrameTag.TORCH_SENSOR
    call = caller if in_work else top
    if call and call.file.endswith(_TORCH_GROUPS) and (in_work or _BLOCKING.search(call.function)):
        return Collective(call.function, "", 0)
    return Collective("a send or a receive", "", 0) if in_work else _blocked_enqueue(inspection)


def _blocked_enqueue(inspection: RankInspection | None) -> Collective | None:
    top = next(iter(stacks.main_frames(inspection)), None)
    if top and top.file.endswith(_TORCH_GROUPS) and _ENQUEUES.fullmatch(top.function):
        return Collective(top.function, "", 0)
    return None
