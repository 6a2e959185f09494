"""Which rank writes which piece. Every holder of a piece reaches the same answer by itself."""

import heapq
from dataclasses import dataclass

from elaunch.checkpoint import boxes, dtypes
from elaunch.checkpoint.arrays.blocks import Block
from elaunch.checkpoint.boxes import Box
from elaunch.checkpoint.manifest import ArrayInfo
from elaunch.checkpoint.outline import Leaf

SPLIT_BYTES = 32 << 20  # a replicated block is shared out in pieces no smaller than this
MAX_FILE_BYTES = 64 << 30


@dataclass(frozen=True, eq=False, slots=True)
class Piece:
    """A box of an array that becomes one tensor in a file."""

    array: str
    info: ArrayInfo
    block: Block
    box: Box
    item_size: int
    size: int


@dataclass(frozen=True)
class Share:
    mine: list[Piece]  # to write
    replicas: list[Piece]  # held here, written by another rank


def share_of(leaves: dict[str, Leaf], rank: int, world_size: int) -> Share:
    """In a world of one, this process writes all that it holds."""
    everyone = tuple(range(world_size))
    held: dict[tuple[int, ...], list[Piece]] = {}
    for name, leaf in leaves.items():
        for block in leaf.blocks:
            holders = (block.holders or everyone) if leaf.owner is None else (leaf.owner,)
            holders = holders if world_size > 1 else (rank,)
            # A rank's empty shard of an array that is not empty needs no place in any file.
            if rank in holders and (boxes.volume(block.box) or not leaf.info.size):
                held.setdefault(holders, []).extend(_pieces(name, leaf.info, block, len(holders)))

    share = Share([], [])
    for holders, pieces in held.items():
        if len(holders) == 1:
            share.mine.extend(pieces)
            continue
        loads = [(0, holder) for holder in holders]
        for piece in sorted(pieces, key=lambda piece: (-piece.size, piece.array, piece.box)):
            load, writer = loads[0]
            heapq.heapreplace(loads, (load + piece.size, writer))
            (share.mine if writer == rank else share.replicas).append(piece)
    return share


def into_files(pieces: list[Piece]) -> list[list[Piece]]:
    files: list[list[Piece]] = []
    room = 0
    # The widest elements go first: safetensors allows no padding, and this keeps all aligned.
    for piece in sorted(pieces, key=lambda piece: -(piece.item_size & -piece.item_size)):
        if not files or piece.size > room:
            files.append([])
            room = MAX_FILE_BYTES
        files[-1].append(piece)
        room -= piece.size
    return files


def _pieces(name: str, info: ArrayInfo, block: Block, holders: int) -> list[Piece]:
    item_size = dtypes.item_size(info.dtype)
    size = boxes.volume(block.box) * item_size
    parts = max(min(holders, size // SPLIT_BYTES), -(-size // MAX_FILE_BYTES))
    if parts <= 1:
        return [Piece(name, info, block, block.box, item_size, size)]
    return [
        Piece(name, info, block, box, item_size, boxes.volume(box) * item_size)
        for box in boxes.cut(block.box, parts)
    ]
