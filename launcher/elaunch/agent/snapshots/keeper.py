"""The keeper: a thread of the agent that hands slots to the ranks, and has them sealed and stored.

Its public methods may be called from any thread. They only queue work for its own.
"""

import contextlib
import functools
import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from elaunch import events
from elaunch.agent.loop import Loop
from elaunch.agent.snapshots.scribe import Done, Scribe
from elaunch.agent.snapshots.shelf import Shelf, Slot, State
from elaunch.agent.snapshots.slot import offset_of
from elaunch.agent.snapshots.stock import Stock
from elaunch.channel import Channel
from elaunch.checkpoint import errors
from elaunch.events import Action, AgentEvent
from elaunch.plan import Plan
from elaunch.text import encodable
from elaunch.worker import keeper_messages as messages

_CORES_FOR_ONE_HASHER = 4


class Keeper:
    def __init__(self, node: int, plan: Plan, emit: Callable[[AgentEvent], None]) -> None:
        # The bytes of slots that each rank has mapped. None while one of them is at it.
        self.mapped: dict[int, int] | None = {}
        self.given_up = 0  # slots
        self._node, self._emit = node, emit
        self._loop, self._shelf = Loop(), Shelf(plan.workers_per_node)
        self._stock = Stock(
            self._shelf,
            self._loop,
            plan.run.checkpoints.snapshot_memory,
            plan.diagnosis.memory_limit,
            lambda mode, reason: emit(events.Budgeted(node, mode, reason)),
        )
        self._scribe = Scribe(plan.run, lambda: self._attempt)
        self._sealer, self._writer = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        hashers = len(os.sched_getaffinity(0)) // _CORES_FOR_ONE_HASHER
        self._hashers = ThreadPoolExecutor(hashers).map if hashers > 1 else map
        self._surroundings = messages.Surroundings({}, b"/")
        self._written: int | None = None
        self._writes = 0  # under way
        self._failed_writes = 0  # in a row
        self._shelved: tuple[int, ...] = ()  # as the supervisor was last told
        self._after_writes: list[Callable[[], None]] = []
        self._after_sealing: list[Callable[[], None]] = []
        self._death: Exception | None = None
        # Of the attempt:
        self._attempt = -1
        self._restores: int | None = None
        self._recalls = 0
        self._ranks: dict[Channel[messages.Request], int] = {}
        self._mapping: set[int] = set()

        assert plan.keeper_socket
        self._listener = _listen(plan.keeper_socket)
        self._loop.watch(self._listener.fileno(), self._accept)
        threading.Thread(target=self._run, name="keeper", daemon=True).start()

    @property
    def held(self) -> int:
        return self._stock.held

    def begin(self, start: events.Start) -> None:
        self._loop.soon(lambda: self._begin(start))

    def end(self, then: Callable[[], None]) -> None:
        """The ranks are dead. `then` is called once the supervisor has been told what they left."""
        self._loop.soon(lambda: self._end(then))

    def settle(self, step: int) -> None:
        self._loop.soon(lambda: self._shelf.settle(step))

    def flush(self, step: int) -> None:
        def flush() -> None:
            self._store(self._shelf.good(step))
            self._after_writes.append(lambda: self._emit(events.Flushed(self._node, step)))

        self._loop.soon(flush)

    def note_ranks(self, used: int) -> None:
        self._loop.soon(lambda: self._stock.note_ranks(used))

    def note_direct_save(self) -> None:
        """The store works. If our writes keep failing all the same, the ranks keep that job."""
        self._loop.soon(lambda: setattr(self._shelf, "stores", self._failed_writes < 2))

    def raise_if_dead(self) -> None:
        if self._death:
            raise self._death

    def _run(self) -> None:
        try:
            while True:
                self._loop.turn(self._stock.interval)
                self._catch_up()
        except Exception as error:
            self._death = error

    def _catch_up(self) -> None:
        """Do whatever the last turn has made possible."""
        shelf = self._shelf
        for slot in self._stock.review():
            self.given_up += 1
            if slot.due and slot.state is State.FILLING:
                self._spoil(Action.SAVE)
        for rank, granted in shelf.answers():
            self._answer(rank, granted)
        mapped = {rank: shelf.mapped_by(rank) for rank in self._ranks.values()}
        self.mapped = None if self._mapping else mapped
        self._tell_steps()
        if not (shelf.has_due or self._writes):
            _call_each(self._after_writes)
        if not shelf.is_sealing:
            _call_each(self._after_sealing)

    def _tell_steps(self, cost: float | None = None) -> None:
        # A snapshot that has been overtaken is no news.
        if self._shelf.steps[-1:] != self._shelved[-1:]:
            self._shelved = self._shelf.steps
            self._emit(events.Shelved(self._node, self._shelved, cost))

    # Attempts and their ranks

    def _begin(self, start: events.Start) -> None:
        self._attempt, self._restores, self._recalls = start.attempt, start.snapshot, 0
        self._written = None
        self._stock.begin_attempt(start.after_oom)
        self._shelf.keep_only(start.snapshot)
        if self._stock.banned:
            self._store(self._shelf.good(start.snapshot))

    def _end(self, then: Callable[[], None]) -> None:
        for channel in list(self._ranks):
            self._hear(channel)
            self._hang_up(channel)
        self._mapping.clear()
        self._shelf.end_attempt()
        self._after_sealing.append(then)

    def _accept(self) -> None:
        channel: Channel[messages.Request] = Channel(self._listener.accept()[0], messages.Request)
        self._loop.watch(channel.fileno(), lambda: self._hear(channel))

    def _hear(self, channel: Channel[messages.Request]) -> None:
        for request in channel.available():
            if isinstance(request, messages.Hello) and request.attempt == self._attempt:
                self._ranks[channel] = request.local_rank
            elif channel in self._ranks:
                self._serve(channel, self._ranks[channel], request)
        if channel.closed:
            self._hang_up(channel)

    def _hang_up(self, channel: Channel[messages.Request]) -> None:
        self._ranks.pop(channel, None)
        if channel.fileno() >= 0:
            self._loop.ignore(channel.fileno())
            channel.close()

    def _serve(
        self, channel: Channel[messages.Request], rank: int, request: messages.Request
    ) -> None:
        self._mapping.discard(rank)
        match request:
            case messages.Surroundings():
                self._surroundings = request
            case messages.Reserve():
                self._shelf.ask(rank, request)
            case messages.Filled():
                if slot := self._shelf.fill(rank, request):
                    self._seal(slot)
            case messages.Recall():
                self._recall(channel)
            case messages.Drain():
                self._after_writes.append(lambda: _tell(channel, messages.Drained(self._written)))
            case messages.Forget():
                self._after_sealing.append(lambda: self._forget(channel, rank))

    def _forget(self, channel: Channel[messages.Request], rank: int) -> None:
        self._shelf.keep_only(None)
        self._tell_steps()
        self._loop.soon(lambda: self._serve(channel, rank, messages.Drain()))

    def _answer(self, rank: int, slot: Slot | None) -> None:
        channel = next((each for each, its in self._ranks.items() if its == rank), None)
        kept = [each.number for each in self._shelf.slots]
        if channel and slot:
            if rank not in slot.mappers:
                slot.mappers.add(rank)
                self._mapping.add(rank)
                self.mapped = None
            granted = messages.Granted(slot.number, offset_of(rank), slot.sizes[rank], kept)
            channel.send(granted, [self._stock.memory[slot].fileno()])
        elif channel:
            channel.send(messages.Refused(kept))

    def _recall(self, channel: Channel[messages.Request]) -> None:
        if slot := self._shelf.good(self._restores):
            memory = self._stock.memory[slot]
            channel.send(messages.Recalled(memory.index_size), [memory.fileno()])
        else:
            channel.send(messages.Refused([]))
        self._recalls += 1
        if self._stock.banned and self._recalls == self._shelf.ranks:
            self._shelf.keep_only(None)

    # From a copy to a checkpoint

    def _seal(self, slot: Slot) -> None:
        filled = [slot.filled[rank] for rank in range(self._shelf.ranks)]
        slot.attempt, slot.stall = self._attempt, max(each.stall for each in filled)
        cost = slot.stall if all(each.typical for each in filled) else None

        def sealed(done: Future[None]) -> None:
            due, error = slot.due, done.exception()
            if error is None:
                slot.state, slot.due = State.GOOD, False
                self._tell_steps(cost)
                self._store(slot if due else None)
                return
            self._shelf.empty(slot)
            if not isinstance(error, errors.CheckpointError):
                self._stock.banned = encodable(f"one could not be sealed: {error!r}")
            if differ := isinstance(error, errors.ReplicaMismatch):
                self._shelf.keep_only(None)  # a sample of their replicas may just have missed it
            if due or differ:
                self._spoil(Action.SAVE)
            elif isinstance(error, errors.NonFinite):
                self._spoil(Action.CHECK)

        work = functools.partial(self._stock.memory[slot].seal, filled, self._hashers)
        self._loop.aside(self._sealer, work, sealed)

    def _store(self, slot: Slot | None) -> None:
        if slot is None or slot.due or slot.is_stored:
            return
        slot.due, memory = True, self._stock.memory[slot]
        self._writes += 1

        def write() -> tuple[Done, float]:
            began = time.monotonic()
            done = self._scribe.write(memory.fileno(), memory.index_size, self._surroundings)
            return done, time.monotonic() - began

        self._loop.aside(self._writer, write, lambda done: self._wrote(slot, *done.result()))

    def _wrote(self, slot: Slot, done: Done, seconds: float) -> None:
        self._writes -= 1
        if done.size is not None:
            self._written, self._failed_writes = slot.step, 0
            facts = (slot.attempt, slot.step, done.size, seconds, slot.stall, done.text)
            self._emit(events.Written(self._node, *facts))
        elif slot not in self._shelf.slots:
            self._spoil(Action.SAVE)  # it was given up under the writer's hands
        else:
            self._failed_writes += 1
            self._spoil(Action.SAVE, f"step {slot.step} was not stored from memory: {done.text}")
        self._shelf.stored(slot, done.size is not None)

    def _spoil(self, needs: Action, warning: str | None = None) -> None:
        """The ranks' own save tells a sick store from bad state, and knows what each calls for."""
        self._shelf.stores &= needs is not Action.SAVE
        self._emit(events.Spoilt(self._node, self._attempt, needs, warning))


def _listen(path: str) -> socket.socket:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)  # a lost agent's
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    listener.listen(socket.SOMAXCONN)
    return listener


def _tell(channel: Channel[messages.Request], reply: messages.Reply) -> None:
    if channel.fileno() >= 0:  # its rank may have died meanwhile
        channel.send(reply)


def _call_each(calls: list[Callable[[], None]]) -> None:
    while calls:
        calls.pop(0)()
