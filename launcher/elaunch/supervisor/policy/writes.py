"""Storing snapshots, one at a time: their holders upload, and then one of them commits."""

import collections
from dataclasses import dataclass, field

from elaunch import commands, entries, events
from elaunch.supervisor.policy.holdings import Snapshot
from elaunch.supervisor.policy.outbox import Outbox


@dataclass
class _Write:
    number: int
    snapshot: Snapshot
    tries: int
    began: float
    committer: int
    uploading: set[int]
    catalogs: list[bytes] = field(default_factory=list)
    stall: float = 0.0


class Writes:
    def __init__(self, out: Outbox) -> None:
        self._out = out
        self._queue: collections.deque[Snapshot] = collections.deque()
        self._current: _Write | None = None
        self._begun = 0

    @property
    def pending(self) -> tuple[tuple[int, int], ...]:
        """The attempt and the step of each snapshot that is being stored, or waits for it."""
        return tuple((snapshot.attempt, snapshot.step) for snapshot in self._queue)

    def add(self, snapshot: Snapshot, now: float) -> None:
        if snapshot not in self._queue:
            self._queue.append(snapshot)
            self.begin_next(now)

    def hear(self, event: events.WriteEvent, now: float) -> entries.Stored | bool:
        """The checkpoint, once there is one. Until then, whether the write has failed."""
        write = self._current
        if write is None or event.write != write.number:
            return False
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
                self._warn(event.warning)
                snapshot.is_stored = True
                self._end(True, now)
                facts = (snapshot.attempt, snapshot.step, now - write.began, event.size)
                return entries.Stored(*facts, write.stall)
            case events.Unwritten():
                text = f"step {snapshot.step} was not stored from memory: {event.reason}"
                self._warn(event.reason and text)
                self._end(False if event.reason else None, now)
                return True
        return False

    def forget(self, node: int) -> None:
        """If the others have the node's part, they begin anew: at a tick, since more may go."""
        for snapshot in self._queue:
            snapshot.gone.add(node)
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
                facts = (self._begun, snapshot.step, snapshot.tries)
                self._out.send([node], commands.Upload(*facts, turns.get(node), node in buddies))
            snapshot.tries += 1

    def _end(self, stored: bool | None, now: float) -> None:
        self._current = None
        self._release(stored)
        self.begin_next(now)

    def _release(self, stored: bool | None) -> None:
        snapshot = self._queue.popleft()
        self._out.send(snapshot.takers, commands.Release(snapshot.step, stored))

    def _warn(self, text: str | None) -> None:
        if text:
            self._out.add(entries.Notice(text, warning=True))
