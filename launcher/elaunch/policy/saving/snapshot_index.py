"""Which node holds what of which snapshot.

- A snapshot is settled once every node of its attempt holds its part, and they agree on all that
  they hold alike. Only then do older ones go.
- One that a node has passed by is dropped on the others, or it would block their slots for good.
- It outlives the loss of a node if that node's buddy has a copy of what only it had.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from elaunch.policy.attempt import Attempt
from elaunch.policy.outbox import Outbox
from elaunch.protocol import commands, events


def backup_node_of(nodes: tuple[int, ...], place: int) -> int | None:
    return nodes[(place + 1) % len(nodes)] if len(nodes) > 1 else None


@dataclass(eq=False)
class IndexedSnapshot:
    step: int
    attempt: int
    takers: tuple[int, ...]
    digest: str
    holders: set[int] = field(default_factory=set)
    copied: set[int] = field(default_factory=set)  # the takers whose buddy has a copy
    gone: set[int] = field(default_factory=set)  # takers, with all that they had
    due_in: int | None = None  # the attempt in which a node last asked to have it stored
    flushed: bool = False
    tries: int = 0  # to store it
    is_stored: bool = False

    def sources(self, among: Collection[int] | None = None) -> tuple[list[int], list[int]] | None:
        """The nodes with their own part, and those whose copy is needed. None if a part is lost."""
        holders, buddies = [], []
        for place, node in enumerate(self.takers):
            if node in self.holders and self._has(node, among):
                holders.append(node)
                continue
            backup_node = backup_node_of(self.takers, place)
            if backup_node is None or node not in self.copied or not self._has(backup_node, among):
                return None
            buddies.append(backup_node)
        return (holders, buddies) if holders else None

    def _has(self, node: int, among: Collection[int] | None) -> bool:
        return node not in self.gone and (among is None or node in among)


@dataclass
class IndexUpdate:
    settled: bool = False
    differ: bool = False
    due: list[IndexedSnapshot] = field(default_factory=list)


class SnapshotIndex:
    def __init__(self, out: Outbox) -> None:
        self.settled: IndexedSnapshot | None = None
        self._out = out
        # Of the attempt:
        self._open: dict[int, IndexedSnapshot] = {}  # by step
        self._passed = 0  # by any node

    def begin(self, attempt: Attempt, from_memory: bool) -> IndexedSnapshot | None:
        self._open, self._passed = {}, 0
        if not from_memory:
            self.settled = None
        elif self.settled:
            self.settled.gone |= set(self.settled.takers) - attempt.hosts.keys()
        return self.settled

    def forget(self, node: int, being_stored: Iterable[IndexedSnapshot]) -> None:
        """A snapshot that is being stored may be older than the settled one."""
        for snapshot in filter(None, [self.settled, *self._open.values(), *being_stored]):
            snapshot.gone.add(node)

    def hear(self, shelved: events.SnapshotsHeld, attempt: Attempt) -> IndexUpdate:
        news, node, held = IndexUpdate(), shelved.node, {kept.step: kept for kept in shelved.held}
        if shelved.forgot:
            self.settled = None
        if self.settled and self.settled.step not in held:
            self.settled.holders.discard(node)
        for step, snapshot in list(self._open.items()):
            if step not in held and (step <= shelved.passed or node in snapshot.holders):
                self._drop(snapshot)
        for kept in shelved.held:
            if self.settled and kept.step <= self.settled.step:
                snapshot = self.settled
                if kept.due and kept.step == snapshot.step and snapshot.due_in != attempt.number:
                    snapshot.due_in = attempt.number
                    news.due.append(snapshot)
            else:
                self._add(node, kept, attempt, news)
        self._passed = max(self._passed, shelved.passed)
        return news

    def _add(
        self, node: int, kept: events.HeldSnapshot, attempt: Attempt, news: IndexUpdate
    ) -> None:
        snapshot = self._open.get(kept.step)
        if snapshot is None and kept.step <= self._passed:
            self._out.send([node], commands.DropSnapshot(attempt.number, kept.step))
            return
        if snapshot is None:
            snapshot = IndexedSnapshot(kept.step, attempt.number, attempt.nodes, kept.digest)
            self._open[kept.step] = snapshot
        snapshot.holders.add(node)
        if kept.copied:
            snapshot.copied.add(node)
        if kept.digest != snapshot.digest:
            news.differ = True
            self._drop(snapshot)
            self._out.send_to_all(
                attempt, commands.DropSnapshot(attempt.number, kept.step, differs=True)
            )
        elif len(snapshot.holders) == len(snapshot.takers):
            del self._open[kept.step]
            self._settle(snapshot, kept.due, attempt, news)

    def _settle(
        self, snapshot: IndexedSnapshot, due: bool, attempt: Attempt, news: IndexUpdate
    ) -> None:
        # A node may have been lost before its buddy got this one's copy, but not the last one's.
        if snapshot.gone and snapshot.sources() is None:
            self._out.send(snapshot.holders, commands.DropSnapshot(attempt.number, snapshot.step))
            return
        self.settled, news.settled = snapshot, True
        if not attempt.is_ending:
            self._out.send_to_all(attempt, commands.SnapshotGood(attempt.number, snapshot.step))
        if due:
            snapshot.due_in = attempt.number
            news.due.append(snapshot)

    def _drop(self, snapshot: IndexedSnapshot) -> None:
        del self._open[snapshot.step]
        self._passed = max(self._passed, snapshot.step)
        self._out.send(snapshot.holders, commands.DropSnapshot(snapshot.attempt, snapshot.step))
