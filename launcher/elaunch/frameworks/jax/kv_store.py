"""The JAX coordinator's key-value store, as a `KVStore` for messages between ranks."""

import os
import sys
from typing import Any

from elaunch.checkpoint.plugins import key_prefix

_ARRIVAL_TIMEOUT_MS = 3_600_000  # The supervisor's deadlines expire first.


class JaxKVStore:
    def __init__(self, client: Any) -> None:
        self._source = client
        self._prefix = key_prefix()

    def put(self, key: str, value: bytes) -> None:
        self._source.key_value_set_bytes(self._prefix + key, value)

    def wait(self, key: str, timeout: float) -> bytes:
        key = self._prefix + key
        return bytes(self._source.blocking_key_value_get_bytes(key, int(timeout * 1000)))

    def remove(self, key: str) -> None:
        self._source.key_value_delete(self._prefix + key)

    def claim(self, key: str, value: bytes) -> bytes:
        try:
            self.put(key, value)
        except RuntimeError as error:
            if "ALREADY_EXISTS" not in str(error):
                raise
            return self.wait(key, 60)
        return value


class _ProcessRanks:
    """Maps process indices to ranks. On TPUs the index follows the slice's wiring, not RANK."""

    def __init__(self, client: Any, process_index: int, rank: int) -> None:
        self.client = client
        self._folder = f"{key_prefix()}rank-of-process/"
        self._known = {process_index: rank}
        client.key_value_set(f"{self._folder}{process_index}", str(rank), allow_overwrite=True)

    def of(self, process_index: int) -> int:
        if process_index not in self._known:
            key = f"{self._folder}{process_index}"
            self.client.blocking_key_value_get(key, _ARRIVAL_TIMEOUT_MS)
            for key, rank in self.client.key_value_dir_get(self._folder):
                self._known[int(key.rpartition("/")[2])] = int(rank)
        return self._known[process_index]


_ranks: list[_ProcessRanks] = []


def rank_of(device: Any) -> int:
    """Return the rank that holds a device, numbered as in `jax_kv_store`."""
    return _ranks[0].of(device.process_index) if _ranks else int(device.process_index)


def jax_kv_store() -> tuple[int, int, JaxKVStore] | None:
    jax = sys.modules.get("jax")
    if jax is None or not jax.distributed.is_initialized():
        _ranks.clear()
        return None
    client = sys.modules["jax._src.distributed"].global_state.client
    rank, size = jax.process_index(), jax.process_count()
    # Agents, logs and incidents all use RANK. Without a launcher, only JAX's index exists.
    if "RANK" in os.environ and os.environ.get("WORLD_SIZE") == str(size):
        rank = int(os.environ["RANK"])
        if not _ranks or _ranks[0].client is not client:
            _ranks[:] = [_ProcessRanks(client, jax.process_index(), rank)]
    return rank, size, JaxKVStore(client)
