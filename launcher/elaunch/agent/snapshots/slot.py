"""The memory of one snapshot: a sparse memfd, with an index and then a region for each rank.

A memfd counts against the cgroup like any memory, and not against the size of /dev/shm.
"""

import mmap
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from elaunch.checkpoint.errors import DamagedCheckpoint
from elaunch.checkpoint.snapshot import image
from elaunch.system.memfd import memfd_create
from elaunch.worker.keeper_messages import Filled

_SPACING = 1 << 40
_STRIDE = 32 << 20  # touched at a time


class SlotMemory:
    """It may be given up while other threads and processes still use it. They then see zeros."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.touched = 0
        self.index_size = 0
        self.opened: image.Opened | None = None  # as it was last sealed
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
        from elaunch.checkpoint.snapshot import sealing

        if not all(part.intact for part in filled):
            raise DamagedCheckpoint("the state was changed while it was being copied")
        regions = [
            sealing.Region(
                offset_of(rank), memoryview(region)[: it.size], it.data_size, it.audits, it.typical
            )
            for rank, (region, it) in enumerate(zip(self._regions, filled, strict=True))
        ]
        self.opened = image.Opened(self.fileno(), sealing.seal(regions, each))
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
