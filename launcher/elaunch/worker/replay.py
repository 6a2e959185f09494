"""Telling the rows of a step that has failed before. After a crash it would be too late."""

from collections.abc import Callable, Iterable
from typing import Any

from elaunch.protocol.events import BatchRows
from elaunch.worker.link import AgentLink

_MOST_SETS = 4
_MOST_ROWS = 10_000

RowsAt = Callable[[int], Iterable[Any]]


class BatchReporter:
    def __init__(self, link: AgentLink, step: int) -> None:
        self._link, self._step = link, step
        self._sets: dict[int, RowsAt] = {}  # by their size
        self._running = False

    def add(self, size: int, rows_at: RowsAt) -> None:
        """The script draws its steps' rows from a set in this way."""
        if size not in self._sets and len(self._sets) < _MOST_SETS:
            self._sets[size] = rows_at
            if self._running:
                self._tell(size)

    def begin(self, step: int) -> None:
        self._running = step == self._step
        for size in self._sets if self._running else ():
            self._tell(size)

    def _tell(self, size: int) -> None:
        rows = [int(row) for row in self._sets[size](self._step)]
        self._link.send(BatchRows(self._step, int(size), rows[:_MOST_ROWS]))
