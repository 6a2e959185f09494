"""Copies a rank's state into its region of a slot. Training waits, so this does little else."""

import collections
import math
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

import msgspec

from elaunch.checkpoint import boxes, chunk_threads, device_digests, replicas, write_plan, writer
from elaunch.checkpoint.arrays import Block, Raw, as_raw
from elaunch.checkpoint.boxes import Box
from elaunch.checkpoint.flatten import FlatTree
from elaunch.checkpoint.manifest import checksum
from elaunch.checkpoint.replicas import DEVICE_DIGEST, ReplicaCheck
from elaunch.checkpoint.write_plan import Piece
from elaunch.snapshots.image import (
    RegionContents,
    SnapshotMetadata,
    file_starts,
)

_IN_FLIGHT = 3  # Concurrent reads per device, which keep it busy while the host copies.
_CHECK_ONE_IN = 8  # A rank checksums one byte of replicas for every this many bytes that it copies.
_MIN_CHECKED_BYTES = 1 << 20  # It always checksums at least this many bytes.

Placed = list[tuple[Piece, int]]  # Pieces with their offsets in the region.
_Reads = collections.deque[tuple[Block, Box, Raw]]


class Copier(Protocol):
    """Makes a framework's devices copy directly into a snapshot's memory."""

    def takes(self, block: Block) -> bool: ...

    def pin(self, region: memoryview) -> Callable[[], object]:
        """Pin the region, and return a function that unpins it. Raises OSError if that fails."""

    def copy(self, placed: Placed, region: memoryview, done: Callable[[bool, float], None]) -> None:
        """Start the copy. `done` is called when it is complete, possibly on another thread.

        `done` gets whether the copy is intact, and the seconds that training has waited for the
        copy since this method returned.
        """

    def wait(self) -> float:
        """Wait for the last copy. Returns the seconds for which the wait kept the devices idle."""


@dataclass(frozen=True)
class Layout:
    """Where each of a rank's pieces goes in its region, and which replicas the rank checks."""

    placed: Placed
    replicas: list[Piece]
    shared: list[Piece]  # The pieces of `placed` that other ranks hold too.
    data_size: int
    contents: bytes

    @property
    def size(self) -> int:
        return self.data_size + len(self.contents)


def layout_of(
    flat: FlatTree, world_size: int, per_node: int, metadata: SnapshotMetadata | None
) -> Layout:
    common, own = write_plan.plan_node_writes(flat, world_size, per_node)
    common_files = write_plan.into_files(common.mine)
    files = [*common_files, *write_plan.into_files(own.mine)]
    *starts, end = file_starts(sum(piece.size for piece in pieces) for pieces in files)
    placed = []
    for offset, pieces in zip(starts, files, strict=True):
        for piece in pieces:
            placed.append((piece, offset))
            offset += piece.size
    contents = RegionContents(
        msgspec.Raw(msgspec.msgpack.encode(replicas.structure_of(flat))),
        flat.extras,
        flat.per_rank,
        flat.private_arrays(),
        [[(piece.array, piece.box) for piece in pieces] for pieces in files],
        len(common_files),
        metadata,
        flat.holders is None,
    )
    held, shared = [*common.replicas, *own.replicas], [*common.shared, *own.shared]
    return Layout(placed, held, shared, end, msgspec.msgpack.encode(contents))


def copy(placed: Placed, region: memoryview) -> None:
    """Read all devices at once. Each needs `_IN_FLIGHT` times `largest_read` of memory."""
    reads: dict[Hashable, _Reads] = collections.defaultdict(collections.deque)
    loads: collections.Counter[Hashable] = collections.Counter()
    for piece, offset in placed:
        if not piece.size:
            continue
        if not (sources := piece.block.by_device()):
            piece.block.read(piece.box, as_raw(region[offset:], piece.box, piece.item_size))
            continue
        for box in boxes.slabs(piece.box, piece.block.largest_read // piece.item_size):
            device = min(sources, key=loads.__getitem__)
            out = as_raw(region[offset:], box, piece.item_size)
            reads[device].append((sources[device], box, out))
            loads[device] += out.nbytes
            offset += out.nbytes
    if queues := [queue for queue in reads.values() for _ in range(min(_IN_FLIGHT, len(queue)))]:
        with ThreadPoolExecutor(len(queues), thread_name_prefix="elaunch-snapshot") as pool:
            list(pool.map(_read_all, queues))


def _read_all(queue: _Reads) -> None:
    while True:
        try:
            block, box, out = queue.popleft()
        except IndexError:
            return
        block.read(box, out)


def replica_checks(layout: Layout, turn: int, step: int) -> list[ReplicaCheck]:
    """Compute checks of the replicas: all of them at turn 0, then a different sample each turn.

    A piece that its device can summarize is not read. All ranks that hold such a piece must sample
    it together, so that choice depends on the step and not on the turn: a rank that has missed a
    snapshot is one turn behind.
    """
    summarized = [
        piece
        for piece in (*layout.shared, *layout.replicas)
        if device_digests.can_summarize(piece) and (not turn or _is_sampled(piece, step))
    ]
    digests = device_digests.digests_of(summarized)
    checks = [(piece.array, piece.box, DEVICE_DIGEST, digest) for piece, digest in digests.items()]
    allowed = max(layout.data_size // _CHECK_ONE_IN, _MIN_CHECKED_BYTES)
    size = sum(piece.size for piece in layout.replicas)
    stride = max(1, math.ceil(size / allowed)) if turn else 1
    others = [piece for piece in layout.replicas if not device_digests.can_summarize(piece)]
    scratch = chunk_threads.scratch(1)
    return checks + [
        (piece.array, piece.box, chunk.number(), checksum(data))
        for chunk in list(writer.chunks_of(others))[turn % stride :: stride]
        for piece, data in writer.read_chunks([chunk], scratch)
    ]


def _is_sampled(piece: Piece, step: int) -> bool:
    """Sample by a hash, because `step % n` could be the same at every periodic snapshot."""
    return int(checksum(f"{step} {piece.array} {piece.box}".encode()), 16) % _CHECK_ONE_IN == 0
