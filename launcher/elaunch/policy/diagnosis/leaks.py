"""Whether a node's memory grows steadily, and when it will run out.

Only the floor of the memory counts, at several time scales, and at one of them it must keep
rising, by a noticeable amount. So a spike, a saw-tooth or a single jump is no leak. Floors
are taken only as the work goes on, so all that one compile or one step takes is a single jump.
"""

import collections
import itertools
from dataclasses import dataclass, field

from elaunch.policy.diagnosis.diagnosis import Diagnosis
from elaunch.protocol.events import MemoryReport
from elaunch.protocol.text import format_duration, format_size

_SCALES = 8
_FLOORS = 4
_NOTICEABLE = 0.02  # of the limit
_MARGIN, _MARGIN_SECONDS = 0.05, 300.0  # of the limit, or of growth if that is less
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
    _risen: int = 0  # since the floor last failed to rise
    _jump: int = 0  # the largest part of that

    def add(self, time: float, used: int) -> None:
        self._floor = min(self._floor, used) if self._count else used
        self._count = (self._count + 1) % self.samples
        if not self._count:
            rise = self._floor - self.floors[-1][1] if self.floors else 0
            self._risen = self._risen + rise if rise > 0 else 0
            self._jump = max(self._jump, rise) if rise > 0 else 0
            self.floors.append((time, self._floor))

    def rate(self, noticeable: float) -> float:
        if len(self.floors) < _FLOORS or self._risen - self._jump < noticeable:
            return 0.0
        pairs = itertools.pairwise(self.floors)
        rates = sorted((high - low) / max(end - start, 1e-3) for (start, low), (end, high) in pairs)
        return rates[1] if rates[0] > 0 else 0.0


@dataclass(frozen=True)
class Forecast:
    rate: float  # bytes a second
    seconds: float  # until the limit is too near
    credible: bool
    weighed: MemoryReport

    def text(self, host: str) -> str:
        weighed = self.weighed
        return (
            f"memory on {host} grows by {format_size(self.rate * 60)} a minute, and is at "
            f"{format_size(weighed.used)} of {format_size(weighed.used + weighed.headroom)}"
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

    def case(self, host: str) -> Diagnosis:
        growth = self.weighed.growth
        culprits = sorted({each.rank for each in growth if each.size * 2 >= growth[0].size})
        summary = f"{self.text(host)}: a planned restart"
        return Diagnosis("leak", culprits, None, summary, self.growers(), advice=(_ADVICE,))


class LeakDetector:
    def __init__(self) -> None:
        self._scales = [_Scale(2 * 4**power) for power in range(_SCALES)]
        self._most = 0
        self._spike = 0  # the furthest that memory has come down again

    def add(self, weighed: MemoryReport, time: float, went_on: bool) -> Forecast | None:
        """`went_on`: the ranks have got further since the weighing before."""
        used, limit = weighed.used, weighed.used + weighed.headroom
        self._most = max(self._most, used)
        self._spike = max(self._spike, self._most - used)
        if went_on:
            for scale in self._scales:
                scale.add(time, used)
        rates = ((scale.rate(_NOTICEABLE * limit), scale) for scale in self._scales)
        rate, scale = max(rates, key=lambda each: each[0])
        if rate <= 0:
            return None
        # A block's floor is from its start, and memory has grown on since.
        (before, _), (closed, floor) = scale.floors[-2], scale.floors[-1]
        peak = max(used, min(used, floor + rate * (time - before)) + self._spike)
        seconds = (limit - min(_MARGIN * limit, _MARGIN_SECONDS * rate) - peak) / rate
        span = closed - scale.floors[0][0]
        return Forecast(rate, seconds, seconds <= _FORESIGHT * span, weighed)
