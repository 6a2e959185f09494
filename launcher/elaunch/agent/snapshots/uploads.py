"""A node's part in storing snapshots. It runs on the keeper's thread."""

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from elaunch import commands, events
from elaunch.agent.loop import Loop
from elaunch.agent.snapshots.copies import Copies
from elaunch.agent.snapshots.scribe import Done, Scribe, Write
from elaunch.agent.snapshots.shelf import Shelf
from elaunch.agent.snapshots.stock import Stock

_FAILURES_BORNE = 2


class Uploads:
    def __init__(
        self,
        node: int,
        scribe: Scribe,
        shelf: Shelf,
        stock: Stock,
        copies: Copies,
        loop: Loop,
        emit: Callable[[events.WriteEvent], None],
    ) -> None:
        self.written: int | None = None  # the last step that was stored
        self._node, self._scribe, self._loop, self._emit = node, scribe, loop, emit
        self._shelf, self._stock, self._copies = shelf, stock, copies
        self._writer = ThreadPoolExecutor(1)
        self._tasks = 0  # of the scribe's, under way or waiting
        self._newest = 0  # write
        self._failures = 0  # in a row, where the ranks then succeeded
        self._has_failed = False  # since their last save: one outage fails every write that waits

    @property
    def is_busy(self) -> bool:
        return self._shelf.has_due or self._tasks > 0

    def upload(self, upload: commands.Upload) -> None:
        self._newest = upload.write
        slot = self._shelf.claim(upload.step) if upload.turn else None
        copy = self._copies.get(upload.step) if upload.copy else None
        images = [each for each in (slot and self._stock.memory[slot], copy) if each]
        if len(images) < bool(upload.turn) + upload.copy:
            self._emit(events.Unwritten(self._node, upload.write, None))
            return
        write = Write([each.index_size for each in images], upload.turn or (0, 1), upload.tries)

        def work() -> Done:
            if upload.write != self._newest:
                return Done("it was begun anew")
            return self._scribe.do(write, [each.fileno() for each in images])

        def uploaded(done: Done) -> events.WriteEvent:
            if not done.failure:
                stall = slot.stall if slot else 0.0
                return events.Uploaded(self._node, upload.write, done.catalogs, stall)
            given_up = slot and slot not in self._shelf.slots  # under the writer's hands
            return events.Unwritten(self._node, upload.write, None if given_up else done.failure)

        self._have_done(work, uploaded)

    def commit(self, commit: commands.Commit) -> None:
        def committed(done: Done) -> events.WriteEvent:
            if done.failure:
                return events.Unwritten(self._node, commit.write, done.failure)
            return events.Committed(self._node, commit.write, done.size, done.warning)

        self._have_done(functools.partial(self._scribe.do, commit), committed)

    def release(self, release: commands.Release) -> None:
        self._shelf.release(release.step)
        if release.stored:
            self.written, self._failures, self._has_failed = release.step, 0, False
        elif release.stored is False:
            self._has_failed, self._shelf.stores = True, False

    def note_direct_save(self) -> None:
        """The store works. If our writes keep failing all the same, the ranks keep that job."""
        self._failures, self._has_failed = self._failures + self._has_failed, False
        self._shelf.stores = self._failures < _FAILURES_BORNE

    def _have_done(
        self, work: Callable[[], Done], report: Callable[[Done], events.WriteEvent]
    ) -> None:
        def finish(done: Future[Done]) -> None:
            self._tasks -= 1
            self._emit(report(done.result()))

        self._tasks += 1
        self._loop.aside(self._writer, work, finish)
