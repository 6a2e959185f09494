"""Delivering from a thread, so that a receiver or a disk that has stopped holds nobody up."""

import queue
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from elaunch.protocol.events import Output

_MESSAGE_BYTES = 200  # what one costs beside its data
_BEHIND = Output(2, b"elaunch: the console is too far behind; see the logs\n")


class Backlog:
    def __init__(self, deliver: Callable[[Output], None], max_bytes: int) -> None:
        self._deliver, self._max_bytes = deliver, max_bytes
        self._queue: queue.SimpleQueue[Output | threading.Event] = queue.SimpleQueue()
        self._queued = self._delivered = 0  # in bytes; each has one writer
        self._dropping = False
        threading.Thread(target=self._run, name="console", daemon=True).start()

    def put(self, output: Output) -> None:
        behind = self._queued - self._delivered > self._max_bytes
        if not (behind and self._dropping):
            output = _BEHIND if behind else output
            self._queued += len(output.data) + _MESSAGE_BYTES
            self._queue.put(output)
        self._dropping = behind

    def flush(self, timeout: float | None = None) -> None:
        reached = threading.Event()
        self._queue.put(reached)
        reached.wait(timeout)

    def _run(self) -> None:
        while True:
            item = self._queue.get()
            if isinstance(item, threading.Event):
                item.set()
            else:
                self._deliver(item)
                self._delivered += len(item.data) + _MESSAGE_BYTES


T = TypeVar("T")


class Courier(Generic[T]):
    def __init__(self, name: str, deliver: Callable[[T], None], most_waiting: int) -> None:
        self._deliver, self._most_waiting = deliver, most_waiting
        self._queue: queue.SimpleQueue[T | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def offer(self, item: T) -> bool:
        """False if it is dropped, because too many are waiting."""
        if has_room := self._queue.qsize() < self._most_waiting:
            self.put(item)
        return has_room

    def put(self, item: T) -> None:
        """For the rare item that must not be dropped."""
        self._queue.put(item)

    def close(self, patience: float) -> bool:
        """Whether all was dealt with in time."""
        self._queue.put(None)
        self._thread.join(patience)
        return not self._thread.is_alive()

    def _run(self) -> None:
        while (item := self._queue.get()) is not None:
            self._deliver(item)
