"""Boxes, the rectangular regions of an array, and how ranges of elements map onto them."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from types import EllipsisType

Box = tuple[tuple[int, int], ...]  # (start, stop) on each axis

MAX_SPLIT_AXES = 8  # The limit keeps `tiles` linear in the number of boxes.


@functools.lru_cache(maxsize=1024)
def whole(shape: tuple[int, ...]) -> Box:
    return tuple((0, length) for length in shape)


@functools.lru_cache(maxsize=1024)
def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def volume(box: Box) -> int:
    return math.prod(shape_of(box))


def intersect(one: Box, other: Box) -> Box | None:
    common = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(one, other, strict=True))
    return common if all(start < stop for start, stop in common) else None


def index(box: Box, within: Box) -> tuple[slice | EllipsisType, ...]:
    """Return the index of `box` in an array that holds `within`.

    The ellipsis makes indexing a 0-d array give a view instead of a scalar.
    """
    pairs = zip(box, within, strict=True)
    return (*(slice(start - zero, stop - zero) for (start, stop), (zero, _) in pairs), ...)


def span(box: Box, low: int, high: int) -> Iterator[Box]:
    """Yield the few boxes that make up elements `low` to `high` of `box`, in C order."""
    if low >= high:
        return
    if high - low == volume(box):
        yield box
        return
    (start, _), inner = box[0], box[1:]
    row = volume(inner)
    first, last = -(-low // row), high // row  # The complete rows are first..last.
    if low % row:
        at = low // row
        for rest in span(inner, low % row, min(high - at * row, row)):
            yield ((start + at, start + at + 1), *rest)
    if first < last:
        yield ((start + first, start + last), *inner)
    if high % row and first <= last:
        for rest in span(inner, 0, high % row):
            yield ((start + last, start + last + 1), *rest)


def extent(box: Box, within: Box) -> tuple[int, int]:
    """Return the first element of `within` that lies in `box` and one past the last, in C order."""
    low = high = 0
    for (start, stop), (zero, end) in zip(box, within, strict=True):
        low = low * (end - zero) + start - zero
        high = high * (end - zero) + stop - 1 - zero
    return low, high + 1


def cut(box: Box, parts: int) -> list[Box]:
    """Cut `box` into up to `parts` even slabs, along the first axis that is longer than one."""
    for axis, (start, stop) in enumerate(box):
        if stop - start > 1 and parts > 1:
            edges = sorted({start + (stop - start) * n // parts for n in range(parts + 1)})
            return [(*box[:axis], edge, *box[axis + 1 :]) for edge in itertools.pairwise(edges)]
    return [box]


def slabs(box: Box, most: int) -> Iterator[Box]:
    """Split `box` into boxes of at most `most` elements, in C order and in at most two shapes."""
    if volume(box) <= most:
        yield box
        return
    (start, stop), inner = box[0], box[1:]
    rows = 1 << max(0, (most // volume(inner)).bit_length() - 1)
    for low in range(start, stop, rows):
        for rest in slabs(inner, most):
            yield ((low, min(low + rows, stop)), *rest)


def tiles(boxes: Sequence[Box], shape: tuple[int, ...]) -> bool:
    """Whether the boxes cover `shape` exactly once.

    A box is the signed sum of the quadrants at its corners. So the boxes tile the shape if and only
    if their signed corners add up to the corners of the shape.
    """
    full = whole(shape)
    if len(boxes) == 1:
        return boxes[0] == full
    if any(len(box) != len(full) or any(a >= b for a, b in box) for box in boxes):
        return False
    split = [axis for axis in range(len(full)) if any(box[axis] != full[axis] for box in boxes)]
    if len(split) > MAX_SPLIT_AXES:
        return False
    corners: Counter[tuple[int, ...]] = Counter()
    for weight, box in [(-1, full), *((1, box) for box in boxes)]:
        for sides in itertools.product((0, 1), repeat=len(split)):
            corner = tuple(box[axis][side] for axis, side in zip(split, sides, strict=True))
            corners[corner] += weight * (-1) ** sum(sides)
    return not any(corners.values())
