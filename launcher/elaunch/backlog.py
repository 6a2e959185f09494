"""Passing output on from a thread, so that a reader who has stopped holds nobody up."""

import queue
import threading
from collections.abc import Callable

from elaunch.events import Output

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
