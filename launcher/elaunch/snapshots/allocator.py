"""Keeping the shelf supplied with as many slots as the node can afford, and no more."""

import functools
import math
import mmap
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from elaunch.checkpoint.errors import DamagedCheckpoint
from elaunch.protocol.events import SnapshotMode
from elaunch.protocol.text import format_size
from elaunch.snapshots import image
from elaunch.snapshots.messages import Filled
from elaunch.snapshots.slot_table import Slot, SlotState, SlotTable
from elaunch.system import memory
from elaunch.system.event_loop import EventLoop
from elaunch.system.memory import memfd_create

MOST_SLOTS = 3  # the newest good snapshot, the next, and one that is being stored
_LEAST_RESERVE = 64 << 20
_MARGIN = 1.5  # between taking memory and giving it up, so that the two do not alternate


@dataclass(frozen=True)
class MemoryBudget:
    setting: int | None  # snapshot.memory; None is auto
    room: int  # what the ranks leave, for snapshots or to spare
    limit: int

    def slots(self, size: int) -> int:
        most = self.room // 2 if self.setting is None else self.setting
        totals = (count * size for count in range(1, MOST_SLOTS + 1))
        return sum(
            total <= most and self.room - total >= _MARGIN * self._reserve(total)
            for total in totals
        )

    def is_pressed(self, held: int) -> bool:
        return held > 0 and self.room - held < self._reserve(held)

    def explain(self, size: int) -> str:
        if self.setting is not None and self.setting // size <= self.slots(size):
            return f"each takes {format_size(size)}, of snapshot.memory={format_size(self.setting)}"
        return (
            f"each takes {format_size(size)}, and the ranks leave {format_size(max(0, self.room))}"
        )

    def _reserve(self, held: int) -> int:
        """What must stay free, for the ranks to grow into before we can see it."""
        return max(min(held // 2, self.limit // 10), _LEAST_RESERVE)


def mode_of(slots: int) -> SnapshotMode:
    return "memory" if slots > 1 else "background" if slots else "off"


_SPACING = 1 << 40
_STRIDE = 32 << 20  # touched at a time


class SlotMemory:
    """It may be given up while other threads and processes still use it. They then see zeros."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.touched = 0
        self.index_size = 0
        self.opened: image.OpenImage | None = None  # as it was last sealed
        self._given_up = False
        self._file = open(memfd_create("elaunch-snapshot"), "r+b", buffering=0)  # noqa: SIM115
        self._file.truncate(offset_of(len(sizes)))
        self._regions = [
            mmap.mmap(self._file.fileno(), size, offset=offset_of(rank))
            for rank, size in enumerate(sizes)
        ]

    def fileno(self) -> int:
        return self._file.fileno()

    def touch(self) -> None:
        """Have the kernel find the pages now, which takes many times as long as a copy."""
        import numpy as np

        for region in self._regions:
            data = np.frombuffer(region, np.uint8)
            for start in range(0, len(data), _STRIDE):
                if self._given_up:
                    return
                data[start : start + _STRIDE : mmap.PAGESIZE] = 0
                self.touched += len(data[start : start + _STRIDE])

    def seal(self, filled: Sequence[Filled], each: Callable[..., Iterable[Any]]) -> None:
        """Raises an error of the checkpoint engine's if the snapshot is not good."""
        from elaunch.snapshots import sealing

        if not all(part.intact for part in filled):
            raise DamagedCheckpoint("the state was changed while it was being copied")
        regions = [
            sealing.FilledRegion(
                offset_of(rank), memoryview(region)[: it.size], it.data_size, it.audits, it.sampled
            )
            for rank, (region, it) in enumerate(zip(self._regions, filled, strict=True))
        ]
        self.opened = image.OpenImage(self.fileno(), sealing.seal(regions, each))
        self.index_size = image.write_index(self.fileno(), self.opened.image)

    def give_up(self) -> None:
        """Free the pages at once, whoever has them mapped."""
        self._given_up, self.touched = True, 0
        for region in self._regions:
            for start in range(0, len(region), _STRIDE):  # each call holds the GIL
                region.madvise(mmap.MADV_REMOVE, start, _STRIDE)

    def __del__(self) -> None:
        self._file.close()


def offset_of(rank: int) -> int:
    return (rank + 1) * _SPACING


_LOOK_INTERVAL, _IDLE_INTERVAL = 0.1, 2.0
_NOTICEABLE = 0.01  # of the limit
_REMEMBERED = 1800.0  # the least room of this long a time counts, and of as long before it


class SlotAllocator:
    def __init__(
        self,
        slot_table: SlotTable,
        loop: EventLoop,
        setting: int | None,
        limit: int | None,
        announce: Callable[[SnapshotMode, str], None],
    ) -> None:
        self.memory: dict[Slot, SlotMemory] = {}
        self.banned: str | None = None  # why, for the rest of the launch
        self._slot_table, self._loop, self._announce = slot_table, loop, announce
        self._setting, self._limit = setting, limit
        self._preparer = ThreadPoolExecutor(1)
        self._mode: SnapshotMode | None = None
        self._ranks_use: int | None = None
        self._now = MemoryBudget(setting, 0, 0)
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
        slot_table, size = self._slot_table, self._slot_table.slot_size
        if size is None or (self._limit is not None and self._ranks_use is None):
            return []
        if size != self._planned_size or time.monotonic() - self._looked >= self.interval:
            self._look()
        self._planned_size, pressed = size, self._now.is_pressed(self.held)
        budget = MemoryBudget(self._setting, int(min(self._lows)), self._now.limit)
        allowed = budget.slots(size)
        if not slot_table.in_use and slot_table.max_slots is not None:
            allowed = min(allowed, slot_table.max_slots)  # ranks that are starting have yet to grow
        if not pressed:
            allowed = max(allowed, slot_table.usable_slots)
        slot_table.max_slots = 0 if self.banned else allowed
        if (mode := mode_of(slot_table.max_slots)) != self._mode:
            self._mode, why = mode, budget.explain(size)
            why = f"memory is running short: {why}" if pressed else why
            self._announce(mode, self.banned or why)
        slot_table.evict_for_due_request()
        gone = slot_table.remove_surplus(pressed)
        for slot in gone:
            # Banned, it may be the one that ranks are restoring from. It goes as they close it.
            if (given_up := self.memory.pop(slot)) and (pressed or not self.banned):
                given_up.give_up()
        if new := slot_table.add_slot_if_needed():
            self._prepare(new)
        return gone

    def _look(self) -> None:
        held, host, self._looked = self.held, memory.headroom(), time.monotonic()
        room, limit = host.free + held, host.limit
        if self._limit is not None:
            room, limit = min(room, self._limit - (self._ranks_use or 0)), min(limit, self._limit)
        self._now = MemoryBudget(self._setting, room, limit)
        if self._looked - self._lows_since > _REMEMBERED:
            self._lows, self._lows_since = [self._lows[1], math.inf], self._looked
        self._lows[1] = min(self._lows[1], room)

    def _is_noticeable(self) -> bool:
        return self.held > _NOTICEABLE * self._now.limit

    def _prepare(self, slot: Slot) -> None:
        try:
            self.memory[slot] = SlotMemory(slot.sizes)
        except OSError as error:
            self._slot_table.slots.remove(slot)
            self.banned = f"the system refuses the memory: {error.strerror}"
            self._loop.call_soon(lambda: None)  # for another review
            return
        done = functools.partial(self._prepared, slot)
        self._loop.run_in_executor(self._preparer, self.memory[slot].touch, done)

    def _prepared(self, slot: Slot, done: Future[None]) -> None:
        done.result()
        slot.state = SlotState.FREE
