"""Catching preemption signals in a rank.

A scheduler may signal the ranks as well as their launcher. A rank that is in its training loop
catches the signal, so that it can save before it exits.
"""

import os
import signal
import threading
from collections.abc import Iterable
from typing import Any

from elaunch import frameworks

# Schedulers warn with these signals. Others, such as SIGINT, keep their usual meaning in a rank.
_PREEMPTION_SIGNALS = {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU}


def _preemption_signals(signals: Iterable[int]) -> set[int]:
    return {number for number in signals if number in _PREEMPTION_SIGNALS}


class PreemptionSignals:
    def __init__(self) -> None:
        self._received = False
        self._previous_handlers: dict[int, Any] = {}

    def catch(self, signals: Iterable[int], replace_sigterm: bool = False) -> None:
        """Catch the signals that have no handler. `replace_sigterm` also replaces SIGTERM's."""
        rank_pid = os.getpid()

        def handle(number: int, _: object) -> None:
            self._received = True
            # A forked child inherits this handler, but its pool expects SIGTERM to end it.
            if os.getpid() != rank_pid and number == signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)

        for number in _preemption_signals(signals) if _can_handle() else ():
            previous = signal.getsignal(number)
            if previous == signal.SIG_DFL or (replace_sigterm and number == signal.SIGTERM):
                self._previous_handlers[number] = previous
                signal.signal(number, handle)

    def release(self) -> None:
        while self._previous_handlers and _can_handle():
            signal.signal(*self._previous_handlers.popitem())

    def consume(self) -> bool:
        """Return whether a signal has arrived since the last call."""
        if received := self._received:
            self._received = False
        return received


def shield_loader_workers(signals: Iterable[int]) -> None:
    """Protect data loader processes in every framework, since a JAX job may load with torch."""
    for framework in frameworks.imported():
        framework.shield_loader_workers(frozenset(_preemption_signals(signals)))


def _can_handle() -> bool:
    return threading.current_thread() is threading.main_thread()
