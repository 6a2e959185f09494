"""The supervisor's index of which node holds its part of which snapshot.

- A snapshot is *settled* once every node of its attempt holds its part, and the digests of their
  replicated state agree. Only then are older snapshots freed.
- If one node skips a snapshot, the other nodes drop it. Otherwise it would block a slot for ever.
- A snapshot survives the loss of a node if the node's backup node holds its backup.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from elaunch.policy.attempt import Attempt
from elaunch.policy.outbox import Outbox
from elaunch.protocol import commands, events


def backup_node_of(nodes: tuple[int, ...], index: int) -> int | None:
    return nodes[(index + 1) % len(nodes)] if len(nodes) > 1 else None


@dataclass(eq=False)
class IndexedSnapshot:
    step: int
    attempt: int
    nodes: tuple[int, ...]  # the nodes of the attempt that took it
    digest: str
    holders: set[int] = field(default_factory=set)
    backed_up: set[int] = field(default_factory=set)  # the nodes whose backup is held
    lost: set[int] = field(default_factory=set)  # the nodes that have left, with all they held
    due_in: int | None = None  # the attempt in which a node last asked to have it stored
    flushed: bool = False  # the supervisor has asked to have it stored
    tries: int = 0  # the uploads that were started
    is_stored: bool = False

    def sources(self, among: Collection[int] | None = None) -> tuple[list[int], list[int]] | None:
        """Return the nodes that hold their own part, and those whose backups are needed.

        Return None if a part is lost. With `among`, only those nodes count.
        """
        holders, backup_nodes = [], []
        for index, node in enumerate(self.nodes):
            if node in self.holders and self._is_available(node, among):
                holders.append(node)
                continue
            backup_node = backup_node_of(self.nodes, index)
            if (
                backup_node is None
                or node not in self.backed_up
                or not self._is_available(backup_node, among)
            ):
                return None
            backup_nodes.append(backup_node)
        return (holders, backup_nodes) if holders else None

    def _is_available(self, node: int, among: Collection[int] | None) -> bool:
        return node not in self.lost and (among is None or node in among)


@dataclass
class IndexUpdate:
    settled: bool = False
    replicas_differ: bool = False
    due: list[IndexedSnapshot] = field(default_factory=list)


class SnapshotIndex:
    def __init__(self, out: Outbox) -> None:
        self.settled: IndexedSnapshot | None = None
        self._out = out
        # The rest belongs to the current attempt.
        self._open: dict[int, IndexedSnapshot] = {}  # the snapshots not yet settled, by step
        self._passed = 0  # some node will gain no more snapshots up to this step

    def begin_attempt(self, attempt: Attempt, from_memory: bool) -> IndexedSnapshot | None:
        self._open, self._passed = {}, 0
        if not from_memory:
            self.settled = None
        elif self.settled:
            self.settled.lost |= set(self.settled.nodes) - attempt.hosts.keys()
        return self.settled

    def forget_past(self, step: int) -> None:
        """The nodes free these snapshots when the next attempt starts."""
        self._open = {}
        if self.settled and self.settled.step > step:
            self.settled = None

    def remove_node(self, node: int, being_stored: Iterable[IndexedSnapshot]) -> None:
        """A snapshot that is being stored may be older than the settled one."""
        for snapshot in filter(None, [self.settled, *self._open.values(), *being_stored]):
            snapshot.lost.add(node)

    def on_snapshots_held(self, report: events.SnapshotsHeld, attempt: Attempt) -> IndexUpdate:
        update, node, held = IndexUpdate(), report.node, {part.step: part for part in report.held}
        if report.forgot:
            self.settled = None
        if self.settled and self.settled.step not in held:
            self.settled.holders.discard(node)
        for step, snapshot in list(self._open.items()):
            if step not in held and (step <= report.passed or node in snapshot.holders):
                self._drop(snapshot)
        for part in report.held:
            if self.settled and part.step <= self.settled.step:
                snapshot = self.settled
                if part.due and part.step == snapshot.step and snapshot.due_in != attempt.number:
                    snapshot.due_in = attempt.number
                    update.due.append(snapshot)
            else:
                self._add(node, part, attempt, update)
        self._passed = max(self._passed, report.passed)
        return update

    def _add(
        self, node: int, part: events.HeldSnapshot, attempt: Attempt, update: IndexUpdate
    ) -> None:
        snapshot = self._open.get(part.step)
        if snapshot is None and part.step <= self._passed:
            self._out.send([node], commands.DropSnapshot(attempt.number, part.step))
            return
        if snapshot is None:
            snapshot = IndexedSnapshot(part.step, attempt.number, attempt.nodes, part.digest)
            self._open[part.step] = snapshot
        snapshot.holders.add(node)
        if part.backed_up:
            snapshot.backed_up.add(node)
        if part.digest != snapshot.digest:
            update.replicas_differ = True
            self._drop(snapshot)
            self._out.send_to_all(
                attempt, commands.DropSnapshot(attempt.number, part.step, differs=True)
            )
        elif len(snapshot.holders) == len(snapshot.nodes):
            del self._open[part.step]
            self._settle(snapshot, part.due, attempt, update)

    def _settle(
        self, snapshot: IndexedSnapshot, due: bool, attempt: Attempt, update: IndexUpdate
    ) -> None:
        # If a node was lost before its backup arrived, keep the previous snapshot instead.
        if snapshot.lost and snapshot.sources() is None:
            self._out.send(snapshot.holders, commands.DropSnapshot(attempt.number, snapshot.step))
            return
        self.settled, update.settled = snapshot, True
        if not attempt.is_ending:
            self._out.send_to_all(attempt, commands.SnapshotSettled(attempt.number, snapshot.step))
        if due:
            snapshot.due_in = attempt.number
            update.due.append(snapshot)

    def _drop(self, snapshot: IndexedSnapshot) -> None:
        del self._open[snapshot.step]
        self._passed = max(self._passed, snapshot.step)
        self._out.send(snapshot.holders, commands.DropSnapshot(snapshot.attempt, snapshot.step))
