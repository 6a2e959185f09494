"""Keeps a framework's global batch the same when the number of ranks changes."""

import msgspec


class BatchSplit(msgspec.Struct, frozen=True):
    """A step has `accumulation` batches of `size` rows on each of `ranks` ranks."""

    size: int
    accumulation: int
    ranks: int

    @property
    def rows(self) -> int:
        return self.size * self.accumulation * self.ranks

    def __str__(self) -> str:
        return f"{self.ranks} x {self.accumulation} batches of {self.size}"


class SplitOptions(msgspec.Struct, frozen=True):
    """What an adapter may change, while each step still gets the same rows."""

    size: bool = False
    accumulation: bool = False


def with_rows(rows: int, asked: BatchSplit, options: SplitOptions) -> BatchSplit | None:
    """Return a split of `rows` rows among the same ranks, with batches no larger than asked for.

    Larger batches might not fit in a device's memory.
    """
    if not asked.size:  # It is not known.
        return None
    share, left_over = divmod(rows, asked.ranks)
    for size in range(asked.size, 0, -1) if options.size else [asked.size]:
        accumulation, rest = divmod(share, size)
        if not (left_over or rest) and (options.accumulation or accumulation == asked.accumulation):
            return BatchSplit(size, accumulation, asked.ranks)
    return None


def rank_counts(rows: int, asked: BatchSplit, options: SplitOptions) -> tuple[int, int]:
    """Return the fewest ranks that can share `rows` rows, and a number that they must divide."""
    size = 1 if options.size else asked.size
    if options.accumulation:
        return 1, rows // size
    return -(-rows // (asked.size * asked.accumulation)), rows // (size * asked.accumulation)
