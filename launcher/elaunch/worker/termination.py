"""A scheduler may signal the ranks as well as their launcher. In a loop they still save first."""

import os
import signal
import threading
from typing import Any


class Termination:
    def __init__(self) -> None:
        self._came = False
        self._before: Any = None

    def catch(self, over_a_handler: bool = False) -> None:
        before, rank_pid = signal.getsignal(signal.SIGTERM), os.getpid()
        if not _can_handle() or not (over_a_handler or before == signal.SIG_DFL):
            return

        def note(*_: object) -> None:
            self._came = True
            if os.getpid() != rank_pid:  # a forked helper, which its pool expects to die
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                signal.raise_signal(signal.SIGTERM)

        self._before = before
        signal.signal(signal.SIGTERM, note)

    def release(self) -> None:
        if self._before is not None and _can_handle():
            signal.signal(signal.SIGTERM, self._before)
            self._before = None

    def take(self) -> bool:
        """Whether the signal has come since the last call."""
        if came := self._came:
            self._came = False
        return came


def _can_handle() -> bool:
    return threading.current_thread() is threading.main_thread()
