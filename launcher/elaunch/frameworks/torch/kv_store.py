"""The torch process group's key-value store, as a `KVStore` for messages between ranks."""

import datetime
import sys
from typing import Any

from elaunch.checkpoint.plugins import key_prefix


class TorchKVStore:
    def __init__(self, store: Any) -> None:
        self._source = store
        self._prefix = key_prefix()

    def put(self, key: str, value: bytes) -> None:
        self._source.set(self._prefix + key, value)

    def wait(self, key: str, timeout: float) -> bytes:
        self._source.wait([self._prefix + key], datetime.timedelta(seconds=timeout))
        return bytes(self._source.get(self._prefix + key))

    def remove(self, key: str) -> None:
        self._source.delete_key(self._prefix + key)

    def claim(self, key: str, value: bytes) -> bytes:
        return bytes(self._source.compare_set(self._prefix + key, b"", value))


def torch_kv_store() -> tuple[int, int, TorchKVStore] | None:
    """Return this process's rank, the world size and the store, if it has joined a torch group."""
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_available() or not dist.is_initialized():
        return None
    store = dist.distributed_c10d._get_default_store()
    return dist.get_rank(), dist.get_world_size(), TorchKVStore(store)
