"""Digests and extreme values that a device computes without sending its data to the host.

Ranks that hold the same piece compare digests, so that only the rank that stores the piece moves it
to the host. Digests are never stored.

For a digest, the elements' bits are read as signed integers, in rows of `ROW`. Each integer is
multiplied by its column's multiplier, and each row is summed modulo 2**64. The multipliers are odd,
so a row in which one element differs always has a different sum. Any other difference is missed
with a probability of at most 2**-32.
"""

import functools
import hashlib
from collections.abc import Iterable, Iterator

import numpy as np

from elaunch.checkpoint import boxes, finite
from elaunch.checkpoint.arrays import Raw, Summary
from elaunch.checkpoint.boxes import Box
from elaunch.checkpoint.finite import NonFiniteArrays, can_be_non_finite, find_non_finite
from elaunch.checkpoint.manifest import checksum
from elaunch.checkpoint.write_plan import Piece

ROW = 1 << 14
_SLAB = 1 << 22  # Elements per reduction. A device may need 8 bytes for each.
_SMALLEST = 64 << 10  # In bytes. A smaller piece is read as quickly as its summary is.


@functools.cache
def multipliers() -> Raw:
    odd: Raw = np.frombuffer(hashlib.shake_128(b"elaunch").digest(8 * ROW), "<i8") | 1
    return odd


def can_summarize(piece: Piece) -> bool:
    """Whether the piece is on a device that can summarize it."""
    return piece.block.summarizes and piece.item_size in (1, 2, 4) and piece.size >= _SMALLEST


def digests_of(pieces: Iterable[Piece]) -> dict[Piece, str]:
    return {piece: checksum(sums) for piece, sums in _summarize(pieces, "row sums")}


def scan_non_finite(pieces: Iterable[Piece]) -> NonFiniteArrays:
    non_finite: NonFiniteArrays = {}
    floats = (piece for piece in pieces if can_be_non_finite(piece.info.dtype))
    for piece, extremes in _summarize(floats, "extremes"):
        finite.record(
            non_finite, piece.array, find_non_finite(memoryview(extremes), piece.info.dtype)
        )
    return non_finite


def digest_on_host(data: memoryview, box: Box, item_size: int) -> str:
    """Return the digest that a device would compute for a piece with these bytes."""
    words, sums = np.frombuffer(data, f"<i{item_size}", boxes.volume(box)), []
    for slab in boxes.slabs(box, _SLAB):
        mine, words = np.split(words, [boxes.volume(slab)])
        rows = (mine[low : low + ROW] for low in range(0, len(mine), ROW))
        sums += [(row * multipliers()[: len(row)]).sum() for row in rows]
    return checksum(np.array(sums, "<i8").tobytes())


def _summarize(pieces: Iterable[Piece], kind: Summary) -> Iterator[tuple[Piece, bytes]]:
    """Queue all of the work on the devices before waiting for any result."""
    begun = [
        (piece, piece.block.summarize(list(boxes.slabs(piece.box, _SLAB)), kind))
        for piece in pieces
    ]
    return ((piece, result().tobytes()) for piece, result in begun)
