"""A node's part in storing snapshots. It runs on the keeper's thread."""

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from elaunch.protocol import commands, events
from elaunch.snapshots.allocator import SlotAllocator
from elaunch.snapshots.backups import Backups
from elaunch.snapshots.slot_table import SlotTable
from elaunch.snapshots.uploader import Uploader, UploadResult, WriteFiles
from elaunch.system.event_loop import EventLoop


class NodeUploads:
    def __init__(
        self,
        node: int,
        uploader: Uploader,
        slot_table: SlotTable,
        allocator: SlotAllocator,
        copies: Backups,
        loop: EventLoop,
        emit: Callable[[events.UploadEvent], None],
    ) -> None:
        self.written: int | None = None  # the last step that was stored
        self._node, self._uploader, self._loop, self._emit = node, uploader, loop, emit
        self._slot_table, self._allocator, self._copies = slot_table, allocator, copies
        self._writer = ThreadPoolExecutor(1)
        self._tasks = 0  # of the scribe's, under way or waiting
        self._newest = 0  # write

    @property
    def is_busy(self) -> bool:
        return self._slot_table.has_due or self._tasks > 0

    def upload(self, upload: commands.Upload) -> None:
        self._newest = upload.write
        slot = self._slot_table.hold_for_upload(upload.step) if upload.turn else None
        copy = self._copies.get(upload.step) if upload.copy else None
        images = [each for each in (slot and self._allocator.memory[slot], copy) if each]
        if len(images) < bool(upload.turn) + upload.copy:
            self._emit(events.UploadFailed(self._node, upload.write, None))
            return
        write = WriteFiles(
            [each.index_size for each in images], upload.turn or (0, 1), upload.tries
        )

        def work() -> UploadResult:
            if upload.write != self._newest:
                return UploadResult("it was begun anew")
            return self._uploader.do(write, [each.fileno() for each in images])

        def uploaded(done: UploadResult) -> events.UploadEvent:
            if not done.failure:
                stall = slot.stall if slot else 0.0
                return events.Uploaded(self._node, upload.write, done.catalogs, stall)
            given_up = slot and slot not in self._slot_table.slots  # under the writer's hands
            return events.UploadFailed(self._node, upload.write, None if given_up else done.failure)

        self._have_done(work, uploaded)

    def commit(self, commit: commands.Commit) -> None:
        def committed(done: UploadResult) -> events.UploadEvent:
            if done.failure:
                return events.UploadFailed(self._node, commit.write, done.failure)
            return events.Committed(self._node, commit.write, done.size, done.warning)

        self._have_done(functools.partial(self._uploader.do, commit), committed)

    def release(self, release: commands.ReleaseSnapshot) -> None:
        self._slot_table.release(release.step)
        if release.stored is not None:
            self._slot_table.breaker.record_upload(release.stored)
        if release.stored:
            self.written = release.step

    def _have_done(
        self, work: Callable[[], UploadResult], report: Callable[[UploadResult], events.UploadEvent]
    ) -> None:
        def finish(done: Future[UploadResult]) -> None:
            self._tasks -= 1
            self._emit(report(done.result()))

        self._tasks += 1
        self._loop.run_in_executor(self._writer, work, finish)
