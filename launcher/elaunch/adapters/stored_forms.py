"""Puts the state of callbacks and loops, which frameworks pickle from rank 0, in a job's tree."""

import json
from typing import Any

import numpy as np

from elaunch.checkpoint.arrays import adapter_of
from elaunch.checkpoint.flatten import flatten_tree
from elaunch.checkpoint.tree_nodes import ModuleBuffer

# A larger array is something like an average of the weights, which is too big to store many times.
_MAX_BYTES_BY_RANK = 64 << 10
_MIN_CAPACITY = 4096


def by_rank(value: Any) -> Any:
    """Each rank gets its own value back, and rank 0's after a resize, as with a module's buffer."""
    return ModuleBuffer(value, True)


def why_not_storable(name: str, value: Any) -> str | None:
    try:
        flatten_tree({name: value}, 0)
    except TypeError as error:
        return str(error).partition(", and nothing is pickled")[0]
    return None


def marked(value: Any) -> Any:
    """Mark what may differ between ranks in a callback's state."""
    if not _has_large_array(value):
        return by_rank(value)
    if isinstance(value, dict):
        return {key: marked(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(marked, value))
    return value


def _has_large_array(value: Any) -> bool:
    if adapter := adapter_of(value):
        return adapter.is_split(value) or adapter.describe(value).size > _MAX_BYTES_BY_RANK
    if isinstance(value, dict | list | tuple):
        return any(map(_has_large_array, value.values() if isinstance(value, dict) else value))
    return hasattr(type(value), "state_dict") and _has_large_array(value.state_dict())


class RecordLog:
    """Stores a growing list of records, and encodes each of them only once.

    The array doubles when it is full, so that a snapshot's layout seldom changes.
    """

    def __init__(self) -> None:
        self._records: list[Any] = []
        self._count = self._used = 0
        self._bytes = np.zeros(_MIN_CAPACITY, np.uint8)

    def encode(self, records: list[Any]) -> np.ndarray:
        if records is not self._records or len(records) < self._count:
            self._records, self._count, self._used = records, 0, 0
            self._bytes = np.zeros(_MIN_CAPACITY, np.uint8)
        new = "".join(f"{json.dumps(each, default=_plain)}\n" for each in records[self._count :])
        end = self._used + len(new)
        if end > len(self._bytes):
            self._bytes = np.pad(self._bytes, (0, (1 << end.bit_length()) - len(self._bytes)))
        self._bytes[self._used : end] = np.frombuffer(new.encode(), np.uint8)
        self._count, self._used = len(records), end
        return self._bytes

    @staticmethod
    def decode(encoded: np.ndarray) -> list[Any]:
        return [json.loads(line) for line in encoded.tobytes().rstrip(b"\0").splitlines()]


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
