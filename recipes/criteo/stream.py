"""Cut the files' rows into global batches, and track the position after each.

Every rank finds every row, which is cheap, and parses only its share. So all ranks hold the same
position, and neither the position nor the order of the rows depends on the world size.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from elaunch import UsageError

from .files import DataFile
from .rows import BEGINNING, Bookmark, Rows, read_rows

Batch = list[Rows]  # it may span pieces of a file, files and epochs


@dataclass(frozen=True)
class Position:
    """All that a checkpoint needs to hold of the stream."""

    step: int = 0  # the step of the next batch
    file: str | None = None  # by name, so that the folder may move or gain files
    bookmark: Bookmark = BEGINNING


class TrainingStream:
    """The rows in the order of the files, over and over."""

    def __init__(self, files: list[DataFile], batch_size: int, position: Position) -> None:
        self.position = position
        self._batches = in_batches(_endless(files, position), batch_size)

    def batch(self, step: int) -> Batch:
        """Steps must increase. If a step is skipped, its rows are skipped too."""
        for _ in range(self.position.step, step):
            next(self._batches)
        batch = next(self._batches)
        self.position = Position(step + 1, batch[-1].file.path.name, batch[-1].bookmark())
        return batch


def one_pass(files: list[DataFile], limit: int | None = None) -> Iterator[Rows]:
    """All rows, or the first `limit`."""
    for file in files:
        for rows in read_rows(file):
            yield rows[:limit]
            if limit is not None and (limit := limit - len(rows)) <= 0:
                return


def in_batches(pieces: Iterable[Rows], batch_size: int) -> Iterator[Batch]:
    """The last batch may be short."""
    batch: Batch = []
    room = batch_size
    for rows in pieces:
        while len(rows) >= room:
            yield [*batch, rows[:room]]
            batch, room, rows = [], batch_size, rows[room:]
        if len(rows):
            batch.append(rows)
            room -= len(rows)
    if batch:
        yield batch


def rows_in(batch: Batch, share: range) -> Batch:
    taken, first = [], 0
    for rows in batch:
        taken.append(rows[max(0, share.start - first) : max(0, share.stop - first)])
        first += len(rows)
    return taken


def _endless(files: list[DataFile], position: Position) -> Iterator[Rows]:
    if position.file is not None:
        # The user may have unpacked a file to fix a row.
        names = [file.path.name.removesuffix(".gz") for file in files]
        if (name := position.file.removesuffix(".gz")) not in names:
            raise UsageError(
                f"this run was reading {position.file}, which is no longer among the files to "
                "train on. Put it back, or start over with another run.name."
            )
        current, *later = files[names.index(name) :]
        yield from read_rows(current, position.bookmark)
        yield from one_pass(later)
    while True:
        epoch = one_pass(files)
        if (first := next(epoch, None)) is None:
            raise UsageError(f"{files[0].path} has no rows to train on. Give other recipe.data.")
        yield first
        yield from epoch
