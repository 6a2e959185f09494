"""Reads what another Python thread is doing."""

import gc
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any


def frame_of(thread: threading.Thread) -> FrameType | None:
    frame: FrameType | None = _read(sys._current_frames, thread)
    return frame


def exception_of(thread: threading.Thread) -> BaseException | None:
    """Return the exception that the thread is handling."""
    found = _read(sys._current_exceptions, thread)
    error: BaseException | None = found[1] if isinstance(found, tuple) else found  # up to 3.11
    return error


def _read(by_thread: Callable[[], dict[int, Any]], thread: threading.Thread) -> Any:
    # In Python 3.11, a garbage collection during this call lets other threads free the frames that
    # it is reading.
    collecting = gc.isenabled()
    gc.disable()
    try:
        return by_thread().get(thread.ident or 0)
    finally:
        if collecting:
            gc.enable()
