"""Delivering from a thread, so that a receiver or a disk that has stopped holds nobody up."""

import queue
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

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
