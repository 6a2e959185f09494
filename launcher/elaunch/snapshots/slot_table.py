"""Which slot holds what. There is no I/O here.

- A snapshot is good once every rank has filled its region and it has been sealed.
- A slot is used again only when a newer snapshot is settled, which is good on every node, or its
  own is dropped, and nothing is to store it. A request that finds no such slot is refused, unless
  it is due for storing.
- The first rank to ask for a step decides for all. A rank that passes a step by makes it void.
- Requests that are due wait for each other and for a slot, and get one answer.
- With room for one slot only, it is used for storing alone, and is overwritten once that is done.
"""

import enum
import itertools
import math
import mmap
from collections.abc import Collection
from dataclasses import dataclass, field

from elaunch.protocol.events import HeldSnapshot
from elaunch.snapshots.messages import Filled, Reserve

_SLACK = 64 << 10  # plain values change in length


class SlotState(enum.Enum):
    PREPARING = enum.auto()
    FREE = enum.auto()
    FILLING = enum.auto()
    SEALING = enum.auto()
    GOOD = enum.auto()
    STALE = enum.auto()  # of no use for a restart, but still being stored


@dataclass(eq=False)
class Slot:
    number: int
    sizes: tuple[int, ...]  # by rank
    state: SlotState = SlotState.PREPARING
    step: int = 0
    due: bool = False  # it is yet to be stored
    digest: str = ""
    copied: bool | None = False  # to the buddy. None: that is under way
    attempt: int = 0
    stall: float = 0.0
    filled: dict[int, Filled] = field(default_factory=dict)
    mappers: set[int] = field(default_factory=set)  # the ranks that it has been handed to


class SlotTable:
    def __init__(self, ranks: int) -> None:
        self.slots: list[Slot] = []
        self.allowed: int | None = None  # until the budget has been asked
        self.stores = True  # False: requests that are due are refused
        self.ranks = ranks
        self.settled = 0
        self._numbers = itertools.count()
        self._sizes: dict[int, int] = {}
        self._asked: dict[int, int] = {}  # each rank's latest step
        self._waiting: dict[int, Reserve] = {}
        self._decided = 0

    @property
    def slot_size(self) -> int | None:
        """None until every rank has asked."""
        return sum(self._sizes.values()) if len(self._sizes) == self.ranks else None

    @property
    def held(self) -> tuple[HeldSnapshot, ...]:
        """What the supervisor can count on. It must hear of the steps in their order."""
        first_to_come = min(self._coming(), default=math.inf)
        return tuple(
            HeldSnapshot(slot.step, slot.digest, bool(slot.copied), slot.due)
            for slot in sorted(self._in(SlotState.GOOD), key=lambda slot: slot.step)
            if slot.step < first_to_come
        )

    @property
    def passed(self) -> int:
        """No step up to this one is still to come into `held`."""
        coming = [*self._coming(), *(request.step for request in self._waiting.values())]
        return min([max(self._asked.values(), default=0), *(step - 1 for step in coming)])

    @property
    def has_due(self) -> bool:
        return any(slot.due for slot in self.slots)

    @property
    def is_sealing(self) -> bool:
        return bool(self._in(SlotState.SEALING))

    @property
    def in_use(self) -> bool:
        """Whether a rank of this attempt has asked for a slot."""
        return bool(self._asked)

    @property
    def fitting(self) -> int:
        return sum(map(self._fits, self.slots))

    def mapped_by(self, rank: int) -> int:
        return sum(slot.sizes[rank] for slot in self.slots if rank in slot.mappers)

    def good(self, step: int | None) -> Slot | None:
        return next((slot for slot in self._in(SlotState.GOOD) if slot.step == step), None)

    def ask(self, rank: int, request: Reserve) -> None:
        self._asked[rank], self._waiting[rank] = request.step, request
        if request.size > self._sizes.get(rank, 0):
            size = request.size + request.size // 256 + _SLACK
            self._sizes[rank] = size + -size % mmap.PAGESIZE
        for slot in self._in(SlotState.FILLING):
            if slot.step < request.step and rank not in slot.filled:
                self.empty(slot)

    def answers(self) -> list[tuple[int, Slot | None]]:
        """For the ranks that need wait no longer."""
        answers = [
            (rank, self._grant(rank, request))
            for rank, request in self._waiting.items()
            if not request.due
        ]
        self._waiting = {rank: each for rank, each in self._waiting.items() if each.due}
        if len(self._waiting) == self.ranks:
            steps = {request.step for request in self._waiting.values()}
            possible = self.stores and self.allowed != 0 and len(steps) == 1
            slot = self._open(max(steps), due=True) if possible else None
            if slot or not possible:
                answers += [(rank, slot) for rank in self._waiting]
                self._waiting = {}
        return answers

    def fill(self, rank: int, filled: Filled) -> Slot | None:
        """Returns the slot if it is now to be sealed."""
        for slot in self._in(SlotState.FILLING):
            if slot.step == filled.step:
                slot.filled[rank] = filled
                if len(slot.filled) == self.ranks:
                    slot.state = SlotState.SEALING
                    return slot
        return None

    def empty(self, slot: Slot) -> None:
        slot.state, slot.due, slot.filled = SlotState.FREE, False, {}

    def settle(self, step: int) -> None:
        self.settled = step
        self._retire([slot for slot in self._in(SlotState.GOOD) if slot.step < step])

    def drop(self, step: int) -> None:
        for slot in self._in(SlotState.GOOD, SlotState.STALE):
            if slot.step == step:
                self.empty(slot)

    def forget(self) -> None:
        """No attempt is to start from what is held now."""
        # One that is due stays, since the supervisor may not have heard of it yet.
        self._retire([slot for slot in self._in(SlotState.GOOD) if not slot.due])

    def claim(self, step: int) -> Slot | None:
        """Keep a snapshot until it is released."""
        slot = next((s for s in self._in(SlotState.GOOD, SlotState.STALE) if s.step == step), None)
        if slot:
            slot.due = True
        return slot

    def release(self, step: int) -> None:
        if slot := self.claim(step):
            slot.due = False
            if slot.state is SlotState.STALE:
                self.empty(slot)

    def begin_attempt(
        self, step: int | None, taken_in: int, storing: Collection[tuple[int, int]]
    ) -> None:
        """Only the snapshot that it starts from stays, and those that are being stored."""
        self.settled = step or 0
        for slot in self._in(SlotState.GOOD, SlotState.STALE):
            slot.due &= (slot.attempt, slot.step) in storing
            if (slot.step, slot.attempt) != (step, taken_in) or slot.state is SlotState.STALE:
                self._retire([slot])

    def end_attempt(self) -> None:
        for slot in self._in(SlotState.FILLING):
            self.empty(slot)
        for slot in self.slots:
            slot.mappers.clear()
        self._asked, self._waiting, self._decided = {}, {}, 0

    def surplus(self, pressed: bool) -> list[Slot]:
        """Take the slots out that are too small or too many. Only pressure takes one in use."""
        gone = [
            slot for slot in self._in(SlotState.FREE, SlotState.PREPARING) if not self._fits(slot)
        ]
        rest = sorted((slot for slot in self.slots if slot not in gone), key=_worth)
        excess = 0 if self.allowed is None else max(0, len(rest) - self.allowed)
        # Sealing would touch the pages again, and is soon over.
        movable = set(SlotState) - {SlotState.SEALING} if pressed else {SlotState.FREE}
        gone += [slot for slot in rest[:excess] if slot.state in movable]
        self.slots = [slot for slot in self.slots if slot not in gone]
        return gone

    def lacking(self) -> Slot | None:
        """A new slot, for the caller to prepare."""
        if (
            self.allowed is None
            or self.slot_size is None
            or self._in(SlotState.FREE, SlotState.PREPARING)
        ):
            return None
        wanted = 3 if self.has_due else 2  # the newest good one, the next, and one being stored
        if len(self.slots) >= min(self.allowed, wanted):
            return None
        sizes = tuple(self._sizes[rank] for rank in range(self.ranks))
        self.slots.append(Slot(next(self._numbers), sizes))
        return self.slots[-1]

    def make_way(self) -> None:
        """Where no further slot can be had, a request that is due outranks the snapshot held."""
        wanted = len(self._waiting) == self.ranks and self.stores
        if wanted and self.allowed == 1 and not self.has_due:
            self.forget()

    def _grant(self, rank: int, request: Reserve) -> Slot | None:
        step = request.step
        if not request.size:
            return None
        slot = next((slot for slot in self._in(SlotState.FILLING) if slot.step == step), None)
        if slot and (slot.due or request.size > slot.sizes[rank]):
            self.empty(slot)
            return None
        is_new = step > self._decided and step == max(self._asked.values())
        self._decided = max(self._decided, step)
        return slot or (self._open(step, due=False) if is_new and (self.allowed or 0) > 1 else None)

    def _open(self, step: int, due: bool) -> Slot | None:
        slot = next(filter(self._fits, self._in(SlotState.FREE)), None)
        if slot:
            slot.state, slot.step, slot.due = SlotState.FILLING, step, due
            self._decided = max(self._decided, step)
        return slot

    def _retire(self, slots: list[Slot]) -> None:
        for slot in slots:
            if slot.due:
                slot.state = SlotState.STALE
            else:
                self.empty(slot)

    def _coming(self) -> list[int]:
        uncopied = [slot for slot in self._in(SlotState.GOOD) if slot.copied is None]
        return [slot.step for slot in (*self._in(SlotState.FILLING, SlotState.SEALING), *uncopied)]

    def _fits(self, slot: Slot) -> bool:
        return all(slot.sizes[rank] >= size for rank, size in self._sizes.items())

    def _in(self, *states: SlotState) -> list[Slot]:
        return [slot for slot in self.slots if slot.state in states]


def _worth(slot: Slot) -> tuple[bool, bool, bool, int]:
    return slot.due, slot.state is SlotState.GOOD, slot.state is not SlotState.FREE, slot.step
