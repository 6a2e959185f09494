"""Whether a node's memory grows steadily, and when it will run out.

Only the floor of the memory counts, at several time scales, and it must have risen three times
running at one of them. So a spike, a saw-tooth or a single jump is no leak.
"""

import collections
import itertools
import math
from dataclasses import dataclass, field

from elaunch.events import Weighed
from elaunch.supervisor.policy.case import Case
from elaunch.text import format_duration, format_size

_SCALES = 8
_FLOORS = 4
_NOTICEABLE = 0.02  # of the limit
_MARGIN = 0.05
_FORESIGHT = 50  # a forecast reaches this many times as far as the growth has been seen
_ADVICE = (
    "See what that process keeps in that phase: a list of tensors, a cache, a loader's buffers. "
    "If nothing does, the allocator may be fragmenting: try memory.allocator=tcmalloc."
)


@dataclass
class _Scale:
    samples: int  # in one block
    floors: collections.deque[tuple[float, int]] = field(
        default_factory=lambda: collections.deque(maxlen=_FLOORS)
    )
    _count: int = 0
    _floor: int = 0

    def add(self, time: float, used: int) -> None:
        self._floor = min(self._floor, used) if self._count else used
        self._count = (self._count + 1) % self.samples
        if not self._count:
            self.floors.append((time, self._floor))

    def rate(self) -> float:
        if len(self.floors) < _FLOORS:
            return 0.0
        pairs = itertools.pairwise(self.floors)
        rates = sorted((high - low) / max(end - start, 1e-3) for (start, low), (end, high) in pairs)
        return rates[1] if rates[0] > 0 else 0.0


@dataclass(frozen=True)
class Forecast:
    rate: float  # bytes a second
    seconds: float  # until the limit is too near
    credible: bool
    weighed: Weighed

    def text(self, host: str) -> str:
        weighed = self.weighed
        return (
            f"memory on {host} grows by {format_size(self.rate * 60)} a minute, and is at "
            f"{format_size(weighed.used)} of {format_size(weighed.used + weighed.room)}"
        )

    def growers(self) -> tuple[str, ...]:
        return tuple(
            f"{each.process} grew by {format_size(each.size)} in phase {each.phase}"
            for each in self.weighed.growth
        )

    def warning(self, host: str, will_restart: bool) -> str:
        plan = (
            "the ranks will be restarted before that"
            if will_restart
            else "it cannot be restarted without loss"
        )
        left = format_duration(round(max(self.seconds, 1)))
        head = f"{self.text(host)}: it runs out in about {left}; {plan}"
        return "\n  ".join([head, *self.growers(), "memory.allocator=tcmalloc may cure it"])

    def case(self, host: str) -> Case:
        growth = self.weighed.growth
        culprits = sorted({each.rank for each in growth if each.size * 2 >= growth[0].size})
        summary = f"{self.text(host)}: a planned restart"
        return Case("leak", culprits, None, summary, self.growers(), advice=(_ADVICE,))


class Leak:
    def __init__(self) -> None:
        self._scales = [_Scale(2 * 4**power) for power in range(_SCALES)]
        self._least, self._most = math.inf, 0
        self._spike = 0  # the furthest that memory has come down again

    def add(self, weighed: Weighed, time: float) -> Forecast | None:
        used, limit = weighed.used, weighed.used + weighed.room
        self._least, self._most = min(self._least, used), max(self._most, used)
        self._spike = max(self._spike, self._most - used)
        for scale in self._scales:
            scale.add(time, used)
        scale = max(self._scales, key=_Scale.rate)
        if (rate := scale.rate()) <= 0 or scale.floors[-1][1] - self._least < _NOTICEABLE * limit:
            return None
        # A block's floor is from its start, and memory has grown on since.
        (before, _), (closed, floor) = scale.floors[-2], scale.floors[-1]
        peak = max(used, min(used, floor + rate * (time - before)) + self._spike)
        seconds = (limit * (1 - _MARGIN) - peak) / rate
        span = closed - scale.floors[0][0]
        return Forecast(rate, seconds, seconds <= _FORESIGHT * span, weighed)
