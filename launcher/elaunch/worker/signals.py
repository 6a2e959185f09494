"""A scheduler may signal the ranks as well as their launcher. In a loop they still save first."""

import os
import signal
import threading
from collections.abc import Iterable
from typing import Any

from elaunch import frameworks

# SIGINT and the like keep their meaning for a rank, since no scheduler sends them as a warning.
_WARNINGS = {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU}


def warnings_among(signals: Iterable[int]) -> set[int]:
    return {number for number in signals if number in _WARNINGS}


class PreemptionSignals:
    def __init__(self) -> None:
        self._came = False
        self._before: dict[int, Any] = {}

    def catch(self, signals: Iterable[int], over_a_handler: bool = False) -> None:
        """Only SIGTERM is taken `over_a_handler`."""
        rank_pid = os.getpid()

        def note(number: int, _: object) -> None:
            self._came = True
            # A forked helper, which its pool expects to die.
            if os.getpid() != rank_pid and number == signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)

        for number in warnings_among(signals) if _can_handle() else ():
            before = signal.getsignal(number)
            if before == signal.SIG_DFL or (over_a_handler and number == signal.SIGTERM):
                self._before[number] = before
                signal.signal(number, note)

    def release(self) -> None:
        while self._before and _can_handle():
            signal.signal(*self._before.popitem())

    def take(self) -> bool:
        """Whether a signal has come since the last call."""
        if came := self._came:
            self._came = False
        return came


def shield_loader_workers(signals: Iterable[int]) -> None:
    """Of every framework, since a JAX job may load its data with torch."""
    for framework in frameworks.imported():
        framework.shield_loader_workers(frozenset(warnings_among(signals)))


def _can_handle() -> bool:
    return threading.current_thread() is threading.main_thread()
