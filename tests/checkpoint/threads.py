"""Runs the ranks of a group as threads of this process."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from elaunch.checkpoint.group import Group


class ThreadKVStore:
    def __init__(self):
        self._values, self._changed = {}, threading.Condition()

    def put(self, key, value):
        with self._changed:
            self._values[key] = value
            self._changed.notify_all()

    def wait(self, key, timeout):
        with self._changed:
            assert self._changed.wait_for(lambda: key in self._values, timeout)
            return self._values[key]

    def claim(self, key, value):
        with self._changed:
            self._changed.notify_all()
            return self._values.setdefault(key, value)

    def remove(self, key):
        pass


class RoundsOfEachThread(threading.local):
    last = -1

    def __next__(self):
        self.last += 1
        return self.last


def on_ranks(size, work):
    """Return `work(group)` of each rank."""
    kv_store = ThreadKVStore()
    groups = [Group(rank, size, kv_store, 20) for rank in range(size)]
    rounds = mock.patch("elaunch.checkpoint.group._ROUNDS", RoundsOfEachThread())
    with rounds, ThreadPoolExecutor(size) as pool:
        return list(pool.map(work, groups))
