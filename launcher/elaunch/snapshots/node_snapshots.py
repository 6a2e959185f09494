"""The snapshots that one node holds, and what it reports about them. This module does no I/O.

The snapshot server and the policy's simulator both drive `NodeSnapshots`. They do the slow work
(sealing, sending a backup, uploading) and pass in the result.
"""

import threading
from collections.abc import Callable, Collection
from typing import Generic, TypeVar

from elaunch.checkpoint import errors
from elaunch.protocol import commands, events
from elaunch.protocol.events import Action
from elaunch.snapshots.slot_table import Slot, SlotState, SlotTable

B = TypeVar("B")  # the contents of a backup


class BackupTable(Generic[B]):
    """The backups that a node holds for another node, so that a snapshot survives that node's loss.

    Any thread may call these methods.
    """

    def __init__(self) -> None:
        self._by_step: dict[int, tuple[int, B]] = {}  # with the attempt that took the snapshot
        self._attempt, self._settled_step = -1, 0
        self._lock = threading.Lock()

    def get(self, step: int | None) -> B | None:
        found = self._by_step.get(step or 0)
        return found[1] if found else None

    def add(self, attempt: int, step: int, sender_steps: Collection[int], backup: B) -> bool:
        """Return whether the backup is kept. One from another attempt is not.

        Older backups go once their step is not among `sender_steps`, the snapshots that the sending
        node still has. Any of those may be settled already, although this node has not heard so.
        """
        with self._lock:
            if attempt != self._attempt:
                return False
            needed = {self._settled_step, *sender_steps}
            self._by_step = {
                each: kept for each, kept in self._by_step.items() if each in needed or each > step
            } | {step: (attempt, backup)}
            return True

    def begin_attempt(self, attempt: int, step: int | None, taken_in: int) -> None:
        """Keep only the backup of the snapshot that the attempt starts from."""
        with self._lock:
            self._attempt, self._settled_step = attempt, step or 0
            kept = self._by_step.get(self._settled_step)
            self._by_step = {self._settled_step: kept} if kept and kept[0] == taken_in else {}

    def settle(self, step: int) -> None:
        with self._lock:
            self._settled_step = step
            self._by_step = {each: kept for each, kept in self._by_step.items() if each >= step}


class NodeSnapshots(Generic[B]):
    def __init__(self, node: int, ranks: int, emit: Callable[[events.SnapshotEvent], None]) -> None:
        self.slot_table = SlotTable(ranks)
        self.backups: BackupTable[B] = BackupTable()
        self._node, self._emit = node, emit
        # The rest belongs to the current attempt.
        self.attempt = -1
        self.backup_node: int | None = None
        self.stored_step: int | None = None  # the last step that was stored from a snapshot
        self._restore_step: int | None = None
        self._reported_held: tuple[events.HeldSnapshot, ...] = ()
        self._reported_passed = 0
        self._cost: float | None = None  # of the newest snapshot, until it is reported

    # The supervisor's commands

    def begin_attempt(self, start: commands.Start) -> None:
        self.attempt, self._restore_step = start.attempt, start.snapshot
        self.backup_node, self.stored_step = start.backup_node, None
        self.slot_table.begin_attempt(start.snapshot, start.taken_in, start.storing)
        self.backups.begin_attempt(start.attempt, start.snapshot, start.taken_in)
        self._reported_held, self._reported_passed = self.slot_table.held, 0

    def restore_sources(self) -> tuple[Slot | None, B | None]:
        """Return what this node has of the snapshot that the attempt starts from."""
        return self.slot_table.find_good(self._restore_step), self.backups.get(self._restore_step)

    def handle(
        self, command: commands.SnapshotSettled | commands.DropSnapshot | commands.ReleaseSnapshot
    ) -> None:
        match command:
            case commands.ReleaseSnapshot():
                self.slot_table.release(command.step)
                if command.stored is not None:
                    self.slot_table.breaker.record_upload(command.stored)
                if command.stored:
                    self.stored_step = command.step
            case _ if command.attempt != self.attempt:
                pass
            case commands.SnapshotSettled():
                self.slot_table.settle(command.step)
                self.backups.settle(command.step)
            case commands.DropSnapshot():
                self.slot_table.drop(command.step)
                if command.differs:
                    self.slot_table.breaker.trip()

    def hold_for_upload(self, upload: commands.Upload) -> tuple[Slot | None, B | None] | None:
        """Return the slot and the backup to write. If one is gone, report that and return None."""
        slot = self.slot_table.hold_for_upload(upload.step) if upload.share else None
        backup = self.backups.get(upload.step) if upload.with_backup else None
        if (upload.share and slot is None) or (upload.with_backup and backup is None):
            self._emit(events.UploadFailed(self._node, upload.upload_id, None))
            return None
        return slot, backup

    def forget(self) -> None:
        """Free the snapshots and have the supervisor start no attempt from them."""
        self.slot_table.forget()
        self.slot_table.settled_step = 0
        self.backups.settle(0)
        self.report(forgot=True)

    # The results of slow work

    def on_sealed(self, slot: Slot, digest: str, sends_backup: bool) -> None:
        """With `sends_backup`, the snapshot is not reported before `on_backup_sent`."""
        slot.state, slot.digest = SlotState.GOOD, digest
        slot.backed_up = None if sends_backup else False
        is_typical = all(each.sampled for each in slot.filled.values())
        self._cost = slot.stall if is_typical else None

    def on_seal_failed(self, slot: Slot, error: BaseException | None) -> None:
        was_due, replicas_differ = slot.due, isinstance(error, errors.ReplicaMismatch)
        self.slot_table.free(slot)
        if replicas_differ:
            # Older snapshots compared only a sample of the replicas, which may have missed it.
            self.slot_table.forget()
        if was_due or replicas_differ:
            self._report_failure(Action.SAVE)
        elif isinstance(error, errors.NonFinite):
            self._report_failure(Action.CHECK)

    def on_backup_sent(self, slot: Slot, attempt: int, step: int, is_kept: bool) -> None:
        if (slot.attempt, slot.step, slot.backed_up) == (attempt, step, None):  # not yet reused
            slot.backed_up = is_kept

    def on_evicted(self, slot: Slot) -> None:
        if slot.due:
            self._report_failure(Action.SAVE)

    # Reports to the supervisor

    def report(self, forgot: bool = False) -> None:
        """Send `SnapshotsHeld` if it would tell the supervisor something new."""
        table = self.slot_table
        # Only other nodes can be waiting to learn that this node has skipped a snapshot.
        held, passed = table.held, 0 if self.backup_node is None else table.passed_step
        known = tuple(each for each in self._reported_held if each.step >= table.settled_step)
        if (held != known or passed > self._reported_passed or forgot) and self.attempt >= 0:
            self._emit(
                events.SnapshotsHeld(self._node, self.attempt, held, passed, self._cost, forgot)
            )
            self._reported_held, self._reported_passed, self._cost = held, passed, None

    def report_final(self) -> None:
        """Report what the attempt leaves. Call this once no slot is being sealed."""
        # Do not wait for backups: an unresponsive backup node may be why the attempt ends.
        for slot in self.slot_table.slots:
            slot.backed_up = bool(slot.backed_up)
        self.report()

    def _report_failure(self, needs: Action) -> None:
        """Ask for the ranks' own save or check, which can tell a failing store from bad state."""
        if needs is Action.SAVE:
            self.slot_table.breaker.trip()
        self._emit(events.SnapshotFailed(self._node, self.attempt, needs))
