"""The copies that a node keeps of what only the node before it has: random streams, small shards.

With them a snapshot outlives the loss of a node. Any thread may call these methods.
"""

import os
import threading

from elaunch.snapshots import image
from elaunch.system.memory import memfd_create

LARGEST = 16 << 20
_MOST_UNSETTLED = 2  # the other node has no slots for more


class Backup:
    def __init__(self, attempt: int, index: bytes, data: bytes) -> None:
        self.attempt, self.index_size = attempt, len(index)
        self._file = open(memfd_create("elaunch-copy"), "r+b", buffering=0)  # noqa: SIM115
        os.pwrite(self.fileno(), index, 0)
        os.pwrite(self.fileno(), data, image.BACKUP_DATA_OFFSET)
        self.opened: image.OpenImage | None = image.open_image(self.fileno(), self.index_size)

    def fileno(self) -> int:
        return self._file.fileno()

    def __del__(self) -> None:
        self._file.close()


class Backups:
    def __init__(self) -> None:
        self._by_step: dict[int, Backup] = {}
        self._attempt, self._settled = -1, 0
        self._lock = threading.Lock()

    def get(self, step: int | None) -> Backup | None:
        return self._by_step.get(step or 0)

    def add(self, attempt: int, step: int, index: bytes, data: bytes) -> bool:
        with self._lock:
            if attempt != self._attempt:
                return False
            self._by_step[step] = Backup(attempt, index, data)
            for old in sorted(self._by_step.keys() - {self._settled})[:-_MOST_UNSETTLED]:
                del self._by_step[old]
            return True

    def begin(self, attempt: int, step: int | None, taken_in: int) -> None:
        """Only the copy of the snapshot that the attempt starts from stays."""
        with self._lock:
            self._attempt, self._settled, kept = attempt, step or 0, self.get(step)
            self._by_step = {self._settled: kept} if kept and kept.attempt == taken_in else {}

    def settle(self, step: int) -> None:
        with self._lock:
            self._settled = step
            self._by_step = {each: copy for each, copy in self._by_step.items() if each >= step}
