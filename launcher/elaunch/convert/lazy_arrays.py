"""An array whose stored chunks are each decoded when a save reaches them, and freed afterwards."""

import functools
import threading
from collections.abc import Callable, Iterable

from elaunch.checkpoint import boxes
from elaunch.checkpoint.arrays import Block, BlockArray, Raw
from elaunch.checkpoint.boxes import Box
from elaunch.checkpoint.manifest import ArrayInfo


def lazy_array(info: ArrayInfo, chunks: Iterable[Box], decode: Callable[[Box], Raw]) -> BlockArray:
    # Uneven sharding leaves empty chunks. An empty array needs one block, which is never read.
    stored = [box for box in chunks if boxes.volume(box)] or [boxes.whole(info.shape)]
    return BlockArray(info, [_DecodedBlock(box, functools.partial(decode, box)) for box in stored])


class _DecodedBlock(Block):
    def __init__(self, box: Box, decode: Callable[[], Raw]) -> None:
        super().__init__(box, None)
        self._decode = decode
        self._lock = threading.Lock()
        self._values: Raw | None = None
        self._unread = 0

    def read(self, box: Box, out: Raw) -> None:
        with self._lock:
            if self._values is None:
                self._values, self._unread = self._decode(), boxes.volume(self.box)
            values = self._values
            self._unread -= boxes.volume(box)
            if self._unread <= 0:
                self._values = None
        out[...] = values.view(out.dtype)[boxes.index(box, self.box)]
