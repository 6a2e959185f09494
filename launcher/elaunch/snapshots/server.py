"""The keeper: a thread of the agent that hands slots to the ranks, and has them sealed.

Its public methods may be called from any thread. Most only queue work for its own. With
snapshots turned off no rank can reach it, so it holds nothing and has nothing to tell.
"""

import functools
import os
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from elaunch.checkpoint import errors
from elaunch.protocol import commands, events
from elaunch.protocol.events import Action, AgentEvent
from elaunch.protocol.plan import LaunchPlan
from elaunch.protocol.text import encodable
from elaunch.snapshots import backups, messages
from elaunch.snapshots.allocator import SlotAllocator, SlotMemory, offset_of
from elaunch.snapshots.peers import PeerReader, Peers
from elaunch.snapshots.slot_table import Slot, SlotState, SlotTable
from elaunch.snapshots.uploader import Uploader
from elaunch.snapshots.uploads import NodeUploads
from elaunch.system.channel import Channel
from elaunch.system.event_loop import EventLoop
from elaunch.system.helpers import listen

_CORES_FOR_ONE_HASHER = 4


class SnapshotServer:
    def __init__(
        self,
        node: int,
        plan: LaunchPlan,
        emit: Callable[[AgentEvent], None],
        peers: Peers,
        require_lease: Callable[[], None],
    ) -> None:
        # The bytes of slots that each rank has mapped. None while one of them is at it.
        self.mapped_bytes: dict[int, int] | None = {}
        self.evicted_slots = 0  # slots
        self.backups = backups.Backups()
        self._node, self._emit, self._peers, self._require_lease = node, emit, peers, require_lease
        self._loop, self._slot_table = EventLoop(), SlotTable(plan.workers.per_node)
        self._allocator = SlotAllocator(
            self._slot_table,
            self._loop,
            plan.snapshot.memory,
            plan.memory.limit,
            lambda mode, reason: emit(events.SnapshotBudget(node, mode, reason)),
        )
        self._uploader = Uploader(plan.run, self._committing_attempt)
        parts = (self._uploader, self._slot_table, self._allocator, self.backups, self._loop)
        self._uploads = NodeUploads(node, *parts, emit)
        self._sealer, self._copier = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        hashers = len(os.sched_getaffinity(0)) // _CORES_FOR_ONE_HASHER
        self._hashers = ThreadPoolExecutor(hashers).map if hashers > 1 else map
        self._after_writes: list[Callable[[], None]] = []
        self._after_sealing: list[Callable[[], None]] = []
        self._death: Exception | None = None
        # Of the attempt:
        self._attempt = -1
        self._backup_node: int | None = None
        self._restores: int | None = None
        self._recalls = 0
        self._ranks: dict[Channel[messages.Request], int] = {}
        self._mapping: set[int] = set()
        self._told: tuple[tuple[events.HeldSnapshot, ...], int] = ((), 0)  # to the supervisor
        self._cost: float | None = None  # of the newest snapshot, until it is told

        if plan.snapshot_server_socket:
            listener = listen(plan.snapshot_server_socket)
            self._loop.add_reader(listener.fileno(), lambda: self._accept(listener))
        if plan.peers_socket:
            PeerReader(plan.peers_socket, peers)
        threading.Thread(target=self._run, name="keeper", daemon=True).start()

    @property
    def held_bytes(self) -> int:
        return self._allocator.held

    def begin_attempt(self, start: commands.Start) -> None:
        self._loop.call_soon(lambda: self._begin(start))

    def end_attempt(self, then: Callable[[], None]) -> None:
        """The ranks are dead. `then` is called once the supervisor has been told what they left."""
        self._loop.call_soon(lambda: self._end(then))

    def handle_command(self, command: commands.SnapshotCommand) -> None:
        self._loop.call_soon(lambda: self._obey(command))

    def set_rank_memory(self, used: int) -> None:
        self._loop.call_soon(lambda: self._allocator.note_ranks(used))

    def read(self, file: str, offset: int, size: int) -> bytes | None:
        """For a peer that restores. Its ranks check every byte."""
        for memory in self._restored():
            if (opened := memory.opened) and file in opened.image.files:
                data = bytearray(size)
                opened.read(file, offset, [memoryview(data)])
                return bytes(data)
        return None

    def raise_if_dead(self) -> None:
        if self._death:
            raise self._death

    def _run(self) -> None:
        try:
            while True:
                self._loop.run_once(self._allocator.interval)
                self._catch_up()
        except Exception as error:
            self._death = error

    def _catch_up(self) -> None:
        """Do whatever the last turn has made possible."""
        slot_table = self._slot_table
        for slot in self._allocator.review():
            self.evicted_slots += 1
            if slot.due:
                self._spoil(Action.SAVE)
        for rank, granted in slot_table.answer_requests():
            self._answer(rank, granted)
        mapped = {rank: slot_table.mapped_bytes(rank) for rank in self._ranks.values()}
        self.mapped_bytes = None if self._mapping else mapped
        self._tell_held()
        if not self._uploads.is_busy:
            _call_each(self._after_writes)
        if not slot_table.is_sealing:
            _call_each(self._after_sealing)

    def _tell_held(self, forgot: bool = False) -> None:
        slot_table = self._slot_table
        # Only other nodes can be waiting for word of a snapshot that this one has passed by.
        held, passed = slot_table.held, 0 if self._backup_node is None else slot_table.passed_step
        told = tuple(kept for kept in self._told[0] if kept.step >= slot_table.settled_step)
        if (held != told or passed > self._told[1] or forgot) and self._attempt >= 0:
            self._emit(
                events.SnapshotsHeld(self._node, self._attempt, held, passed, self._cost, forgot)
            )
            self._told, self._cost = (held, passed), None

    def _obey(self, command: commands.SnapshotCommand) -> None:
        match command:
            case commands.Upload():
                self._uploads.upload(command)
            case commands.Commit():
                self._uploads.commit(command)
            case commands.ReleaseSnapshot():
                self._uploads.release(command)
            case _ if command.attempt != self._attempt:
                pass
            case commands.SnapshotGood():
                self._slot_table.settle(command.step)
                self.backups.settle(command.step)
            case commands.DropSnapshot():
                self._slot_table.drop(command.step)
                if command.differs:
                    self._slot_table.breaker.trip()

    # Attempts and their ranks

    def _begin(self, start: commands.Start) -> None:
        self._attempt, self._restores, self._recalls = start.attempt, start.snapshot, 0
        self._backup_node, self._uploads.written = start.backup_node, None
        self._allocator.begin_attempt(start.after_oom)
        self._slot_table.begin_attempt(start.snapshot, start.taken_in, start.storing)
        self.backups.begin(start.attempt, start.snapshot, start.taken_in)
        self._told = self._slot_table.held, 0
        if self._allocator.banned and (slot := self._slot_table.find_good(start.snapshot)):
            slot.due = True

    def _end(self, then: Callable[[], None]) -> None:
        for channel in list(self._ranks):
            self._hear(channel)
            self._hang_up(channel)
        self._mapping.clear()
        self._slot_table.end_attempt()

        def tell() -> None:
            # A buddy that does not answer may be why the attempt ends.
            for slot in self._slot_table.slots:
                slot.backed_up = bool(slot.backed_up)
            self._tell_held()
            then()

        self._after_sealing.append(tell)

    def _accept(self, listener: socket.socket) -> None:
        channel: Channel[messages.Request] = Channel(listener.accept()[0], messages.Request)
        self._loop.add_reader(channel.fileno(), lambda: self._hear(channel))

    def _hear(self, channel: Channel[messages.Request]) -> None:
        for request in channel.available():
            if isinstance(request, messages.RankHello) and request.attempt == self._attempt:
                self._ranks[channel] = request.local_rank
            elif channel in self._ranks:
                self._serve(channel, self._ranks[channel], request)
        if channel.closed:
            self._hang_up(channel)

    def _hang_up(self, channel: Channel[messages.Request]) -> None:
        self._ranks.pop(channel, None)
        if channel.fileno() >= 0:
            self._loop.remove_reader(channel.fileno())
            channel.close()

    def _serve(
        self, channel: Channel[messages.Request], rank: int, request: messages.Request
    ) -> None:
        def forget() -> None:
            if channel not in self._ranks:
                return  # the rank died while it waited, and the next attempt may start from these
            self._slot_table.forget()
            self._slot_table.settled_step = 0
            self.backups.settle(0)
            self._tell_held(forgot=True)
            _tell(channel, messages.Drained(self._uploads.written))

        self._mapping.discard(rank)
        match request:
            case messages.RankEnvironment():
                self._uploader.surroundings = request
            case messages.Reserve():
                self._slot_table.request(rank, request)
            case messages.Filled():
                if slot := self._slot_table.mark_filled(rank, request):
                    self._seal(slot)
            case messages.OpenSnapshot():
                self._recall(channel)
            case messages.Drain():
                self._after_writes.append(
                    lambda: _tell(channel, messages.Drained(self._uploads.written))
                )
            case messages.Forget():
                self._after_writes.append(lambda: self._after_sealing.append(forget))
            case messages.DirectSaveSucceeded():
                self._slot_table.breaker.record_direct_save()

    def _answer(self, rank: int, slot: Slot | None) -> None:
        channel = next((each for each, its in self._ranks.items() if its == rank), None)
        kept = [each.number for each in self._slot_table.slots]
        if channel and slot:
            if rank not in slot.mapped_by:
                slot.mapped_by.add(rank)
                self._mapping.add(rank)
                self.mapped_bytes = None
            granted = messages.Granted(slot.number, offset_of(rank), slot.sizes[rank], kept)
            channel.send(granted, [self._allocator.memory[slot].fileno()])
        elif channel:
            channel.send(messages.Refused(kept))

    def _restored(self) -> list[SlotMemory | backups.Backup]:
        """What is here of the snapshot that the attempt starts from."""
        slot, copy = self._slot_table.find_good(self._restores), self.backups.get(self._restores)
        return [each for each in (slot and self._allocator.memory.get(slot), copy) if each]

    def _recall(self, channel: Channel[messages.Request]) -> None:
        found = self._restored()
        recalled = messages.SnapshotImages(self._node, [each.index_size for each in found])
        channel.send(recalled, [each.fileno() for each in found])
        self._recalls += 1
        if self._allocator.banned and self._recalls == self._slot_table.ranks:
            self._after_writes.append(self._slot_table.forget)

    # From the ranks' copies to a good snapshot

    def _seal(self, slot: Slot) -> None:
        filled = [slot.filled[rank] for rank in range(self._slot_table.ranks)]
        slot.attempt, slot.stall = self._attempt, max(each.stall for each in filled)
        memory = self._allocator.memory[slot]

        def sealed(done: Future[None]) -> None:
            due, error = slot.due, done.exception()
            if error is None and memory.opened:
                slot.state, slot.digest = SlotState.GOOD, memory.opened.image.digest
                self._cost = slot.stall if all(each.sampled for each in filled) else None
                self._store_backup(slot, memory)
                return
            self._slot_table.free(slot)
            if not isinstance(error, errors.CheckpointError):
                self._allocator.banned = encodable(f"one could not be sealed: {error!r}")
            if differ := isinstance(error, errors.ReplicaMismatch):
                self._slot_table.forget()  # a sample of their replicas may just have missed it
            if due or differ:
                self._spoil(Action.SAVE)
            elif isinstance(error, errors.NonFinite):
                self._spoil(Action.CHECK)

        self._loop.run_in_executor(
            self._sealer, functools.partial(memory.seal, filled, self._hashers), sealed
        )

    def _store_backup(self, slot: Slot, memory: SlotMemory) -> None:
        backup_node, attempt, step, opened = (
            self._backup_node,
            self._attempt,
            slot.step,
            memory.opened,
        )
        slot.backed_up = False
        if (
            backup_node is None
            or opened is None
            or (copy := opened.make_backup(backups.LARGEST)) is None
        ):
            return
        slot.backed_up = None

        def left(done: Future[bool]) -> None:
            if (slot.attempt, slot.step, slot.backed_up) == (attempt, step, None):
                slot.backed_up = done.exception() is None and done.result()

        work = functools.partial(self._peers.store_backup, backup_node, attempt, step, *copy)
        self._loop.run_in_executor(self._copier, work, left)

    def _spoil(self, needs: Action) -> None:
        """The ranks' own save tells a sick store from bad state, and knows what each calls for."""
        if needs is Action.SAVE:
            self._slot_table.breaker.trip()
        self._emit(events.SnapshotFailed(self._node, self._attempt, needs))

    def _committing_attempt(self) -> int:
        self._require_lease()
        return self._attempt


def _tell(channel: Channel[messages.Request], reply: messages.Reply) -> None:
    if channel.fileno() >= 0:  # its rank may have died meanwhile
        channel.send(reply)


def _call_each(calls: list[Callable[[], None]]) -> None:
    while calls:
        calls.pop(0)()
