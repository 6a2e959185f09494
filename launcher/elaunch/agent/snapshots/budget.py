"""How many slots a node can afford, and when it must give some up."""

from dataclasses import dataclass

from elaunch.events import SnapshotMode
from elaunch.text import format_size

MOST_SLOTS = 3  # the newest good snapshot, the next, and one that is being stored
_LEAST_RESERVE = 64 << 20
_MARGIN = 1.5  # between taking memory and giving it up, so that the two do not alternate


@dataclass(frozen=True)
class Budget:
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
