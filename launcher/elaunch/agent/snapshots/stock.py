"""Keeping the shelf supplied with as many slots as the node can afford, and no more."""

import functools
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from elaunch.agent import memory
from elaunch.agent.loop import Loop
from elaunch.agent.snapshots.budget import Budget, mode_of
from elaunch.agent.snapshots.shelf import Shelf, Slot, State
from elaunch.agent.snapshots.slot import SlotMemory
from elaunch.events import SnapshotMode
from elaunch.text import format_size

_LOOK_INTERVAL, _IDLE_INTERVAL = 0.1, 2.0
_NOTICEABLE = 0.01  # of the limit
_REMEMBERED = 1800.0  # the least room of this long a time counts, and of as long before it


class Stock:
    def __init__(
        self,
        shelf: Shelf,
        loop: Loop,
        setting: int | None,
        limit: int | None,
        announce: Callable[[SnapshotMode, str], None],
    ) -> None:
        self.memory: dict[Slot, SlotMemory] = {}
        self.banned: str | None = None  # why, for the rest of the launch
        self._shelf, self._loop, self._announce = shelf, loop, announce
        self._setting, self._limit = setting, limit
        self._preparer = ThreadPoolExecutor(1)
        self._mode: SnapshotMode | None = None
        self._ranks_use: int | None = None
        self._now = Budget(setting, 0, 0)
        self._lows, self._lows_since = [math.inf, math.inf], 0.0
        self._looked, self._planned_size = -math.inf, 0

    @property
    def held(self) -> int:
        """From any thread."""
        return sum(each.touched for each in list(self.memory.values()))

    @property
    def interval(self) -> float:
        """Between reviews."""
        return _LOOK_INTERVAL if self._is_noticeable() else _IDLE_INTERVAL

    def begin_attempt(self, after_oom: bool) -> None:
        if after_oom and self._is_noticeable():
            self.banned = f"the node ran out of memory while they took {format_size(self.held)}"
        self._lows, self._ranks_use, self._looked = [math.inf, math.inf], None, -math.inf

    def note_ranks(self, used: int) -> None:
        self._ranks_use = used
        if self._limit is not None:
            self._looked = -math.inf

    def review(self) -> list[Slot]:
        """Returns the slots that were given up."""
        shelf, size = self._shelf, self._shelf.slot_size
        if size is None or (self._limit is not None and self._ranks_use is None):
            return []
        if size != self._planned_size or time.monotonic() - self._looked >= self.interval:
            self._look()
        self._planned_size, pressed = size, self._now.is_pressed(self.held)
        budget = Budget(self._setting, int(min(self._lows)), self._now.limit)
        allowed = budget.slots(size)
        if not shelf.in_use and shelf.allowed is not None:
            allowed = min(allowed, shelf.allowed)  # ranks that are starting have yet to grow
        if not pressed:
            allowed = max(allowed, shelf.fitting)
        shelf.allowed = 0 if self.banned else allowed
        if (mode := mode_of(shelf.allowed)) != self._mode:
            self._mode, why = mode, budget.explain(size)
            why = f"memory is running short: {why}" if pressed else why
            self._announce(mode, self.banned or why)
        shelf.make_way()
        gone = shelf.surplus(pressed)
        for slot in gone:
            # Banned, it may be the one that ranks are restoring from. It goes as they close it.
            if (given_up := self.memory.pop(slot)) and (pressed or not self.banned):
                given_up.give_up()
        if new := shelf.lacking():
            self._prepare(new)
        return gone

    def _look(self) -> None:
        held, host, self._looked = self.held, memory.room(), time.monotonic()
        room, limit = host.free + held, host.limit
        if self._limit is not None:
            room, limit = min(room, self._limit - (self._ranks_use or 0)), min(limit, self._limit)
        self._now = Budget(self._setting, room, limit)
        if self._looked - self._lows_since > _REMEMBERED:
            self._lows, self._lows_since = [self._lows[1], math.inf], self._looked
        self._lows[1] = min(self._lows[1], room)

    def _is_noticeable(self) -> bool:
        return self.held > _NOTICEABLE * self._now.limit

    def _prepare(self, slot: Slot) -> None:
        try:
            self.memory[slot] = SlotMemory(slot.sizes)
        except OSError as error:
            self._shelf.slots.remove(slot)
            self.banned = f"the system refuses the memory: {error.strerror}"
            self._loop.soon(lambda: None)  # for another review
            return
        done = functools.partial(self._prepared, slot)
        self._loop.aside(self._preparer, self.memory[slot].touch, done)

    def _prepared(self, slot: Slot, done: Future[None]) -> None:
        done.result()
        slot.state = State.FREE
