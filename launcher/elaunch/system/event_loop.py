"""A minimal event loop for one thread. Its methods are named as in asyncio."""

import os
import queue
import selectors
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import TypeVar

T = TypeVar("T")


class EventLoop:
    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._wakeup = os.eventfd(0)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._wakeup, selectors.EVENT_READ, self._wake)

    def call_soon(self, call: Callable[[], object]) -> None:
        """Run `call` on the loop. Any thread may call this."""
        self._calls.put(call)
        os.eventfd_write(self._wakeup, 1)

    def run_in_executor(
        self, pool: Executor, work: Callable[[], T], then: Callable[[Future[T]], None]
    ) -> None:
        """Run `work` in the pool, and afterwards `then` on the loop."""
        pool.submit(work).add_done_callback(lambda done: self.call_soon(lambda: then(done)))

    def add_reader(self, descriptor: int, read: Callable[[], object]) -> None:
        """Call `read` whenever the descriptor is readable, until `read` returns False."""
        self._selector.register(descriptor, selectors.EVENT_READ, read)

    def remove_reader(self, descriptor: int) -> None:
        if descriptor in self._selector.get_map():
            self._selector.unregister(descriptor)

    def run_once(self, timeout: float | None) -> None:
        for key, _ in self._selector.select(timeout):
            # An earlier reader in this iteration may have closed the descriptor.
            if self._selector.get_map().get(key.fd) is key and key.data() is False:
                self.remove_reader(key.fd)

    def _wake(self) -> None:
        os.eventfd_read(self._wakeup)
        while not self._calls.empty():
            self._calls.get()()
