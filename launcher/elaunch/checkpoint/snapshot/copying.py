"""A rank's side of a snapshot. Training waits for this, so it is little more than the copy."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import msgspec

from elaunch.checkpoint import boxes, pipeline, replicas, shares, writer
from elaunch.checkpoint.arrays.blocks import Block, HostBlock, as_raw
from elaunch.checkpoint.outline import Outline
from elaunch.checkpoint.shares import Piece
from elaunch.checkpoint.snapshot.contents import Audit, Contents, Label, file_starts

_AUDITED_SHARE = 8  # a rank checksums one byte of replicas for this many that it copies,
_LEAST_AUDITED = 1 << 20  # or at least these

Placed = list[tuple[Piece, int]]  # with their offsets in the region


class Copier(Protocol):
    """A framework's way to have its devices copy straight into a snapshot's memory."""

    def takes(self, block: Block) -> bool: ...

    def pin(self, region: memoryview) -> Callable[[], object]:
        """Returns what undoes it. Raises OSError, with the reason, if it is refused."""

    def copy(self, placed: Placed, region: memoryview, done: Callable[[bool, float], None]) -> None:
        """`done` is called, perhaps later and on another thread, once all is copied.

        It is told whether the copy is intact, and the seconds for which training has waited for it
        since this returned.
        """

    def wait(self) -> float:
        """Until the last copy is done. Returns the seconds for which that kept the devices idle."""


@dataclass(frozen=True)
class Layout:
    placed: Placed
    replicas: list[Piece]
    data_size: int
    contents: bytes

    @property
    def size(self) -> int:
        return self.data_size + len(self.contents)


def layout_of(outline: Outline, world_size: int, per_node: int, label: Label | None) -> Layout:
    common, own = shares.shares_on_node(outline.leaves, outline.rank, world_size, per_node)
    common_files = shares.into_files(common.mine)
    files = [*common_files, *shares.into_files(own.mine)]
    *starts, end = file_starts(sum(piece.size for piece in pieces) for pieces in files)
    placed = []
    for offset, pieces in zip(starts, files, strict=True):
        for piece in pieces:
            placed.append((piece, offset))
            offset += piece.size
    contents = Contents(
        msgspec.Raw(msgspec.msgpack.encode(replicas.shape_of(outline))),
        outline.extras,
        outline.own,
        outline.private_arrays(),
        [[(piece.array, piece.box) for piece in pieces] for pieces in files],
        len(common_files),
        label,
    )
    return Layout(placed, [*common.replicas, *own.replicas], end, msgspec.msgpack.encode(contents))


def copy(placed: Placed, region: memoryview) -> None:
    for piece, offset in placed:
        if isinstance(piece.block, HostBlock):
            piece.block.read(piece.box, as_raw(region[offset:], piece.box, piece.item_size))
            continue
        for chunk in writer.chunks_of([piece]):
            for box in boxes.span(piece.box, chunk.low, chunk.high):
                out = as_raw(region[offset:], box, piece.item_size)
                piece.block.read(box, out)
                offset += out.nbytes


def audit(layout: Layout, turn: int) -> list[Audit]:
    """Checksums of the replicas: of all at turn 0, and after that of another sample each turn."""
    allowed = max(layout.data_size // _AUDITED_SHARE, _LEAST_AUDITED)
    size = sum(piece.size for piece in layout.replicas)
    stride = max(1, math.ceil(size / allowed)) if turn else 1
    sample = list(writer.chunks_of(layout.replicas))[turn % stride :: stride]
    scratch = pipeline.scratch(1)
    return [
        (chunk.piece.array, chunk.piece.box, chunk.number(), digest)
        for chunk in sample
        for _, _, digest, _ in writer.prepare(False, [chunk], scratch)
    ]
