"""Storing snapshots, one at a time: their holders upload, and then one of them commits."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from elaunch.policy.outbox import Outbox
from elaunch.policy.saving.snapshot_index import IndexedSnapshot
from elaunch.protocol import commands, entries, events


@dataclass(frozen=True)
class FailedUpload:
    """The snapshot was not stored, so the ranks have to save for themselves."""


Outcome: TypeAlias = entries.CheckpointStored | FailedUpload


@dataclass
class _Write:
    number: int
    snapshot: IndexedSnapshot
    tries: int
    began: float
    committer: int
    uploading: set[int]
    catalogs: list[bytes] = field(default_factory=list)
    stall: float = 0.0


class UploadCoordinator:
    def __init__(self, out: Outbox) -> None:
        self._out = out
        self._queue: collections.deque[IndexedSnapshot] = collections.deque()
        self._current: _Write | None = None
        self._begun = 0

    @property
    def snapshots(self) -> Sequence[IndexedSnapshot]:
        """The one that is being stored, then those that wait for it."""
        return self._queue

    @property
    def pending(self) -> tuple[tuple[int, int], ...]:
        """The attempt and the step of each of those."""
        return tuple((snapshot.attempt, snapshot.step) for snapshot in self._queue)

    def add(self, snapshot: IndexedSnapshot, now: float) -> None:
        if snapshot not in self._queue:
            self._queue.append(snapshot)
            self.begin_next(now)

    def on_event(self, event: events.UploadEvent, now: float) -> Outcome | None:
        """None unless this ends the write."""
        write = self._current
        if write is None or event.write != write.number:
            return None
        snapshot = write.snapshot
        match event:
            case events.Uploaded() if event.node in write.uploading:
                write.uploading.remove(event.node)
                write.catalogs += event.catalogs
                write.stall = max(write.stall, event.stall)
                if not write.uploading:
                    commit = commands.Commit(write.number, write.tries, tuple(write.catalogs))
                    self._out.send([write.committer], commit)
            case events.Committed():
                if event.warning:
                    self._out.add(entries.Notice(event.warning, warning=True))
                snapshot.is_stored = True
                self._end(True, now)
                took = now - write.began
                return entries.CheckpointStored(
                    snapshot.attempt, snapshot.step, took, event.size, write.stall
                )
            case events.UploadFailed():
                if event.reason:
                    text = f"step {snapshot.step} was not stored from memory: {event.reason}"
                    self._out.add(entries.Notice(text, warning=True))
                self._end(False if event.reason else None, now)
                return FailedUpload()
        return None

    def forget(self, node: int) -> None:
        """If the others have the node's part, they begin anew: at a tick, since more may go."""
        write = self._current
        if write and (node in write.uploading or node == write.committer):
            self._current = None

    def begin_next(self, now: float) -> None:
        while self._queue and self._current is None:
            snapshot = self._queue[0]
            if snapshot.is_stored or (sources := snapshot.sources()) is None:
                self._release(snapshot.is_stored or None)
                continue
            holders, buddies = sources[0], set(sources[1])
            self._begun += 1
            turns = {node: (place, len(holders)) for place, node in enumerate(holders)}
            nodes = turns.keys() | buddies
            self._current = _Write(self._begun, snapshot, snapshot.tries, now, holders[0], nodes)
            for node in nodes:
                upload = commands.Upload(
                    self._begun, snapshot.step, snapshot.tries, turns.get(node), node in buddies
                )
                self._out.send([node], upload)
            snapshot.tries += 1

    def _end(self, stored: bool | None, now: float) -> None:
        self._current = None
        self._release(stored)
        self.begin_next(now)

    def _release(self, stored: bool | None) -> None:
        snapshot = self._queue.popleft()
        self._out.send(snapshot.takers, commands.ReleaseSnapshot(snapshot.step, stored))
