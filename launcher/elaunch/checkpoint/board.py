"""The frameworks' own key-value stores, through which ranks pass small messages.

These carry no tensors and use no collective, so they cannot disturb the order of the job's own.
Both are private APIs, and this is the only place that touches them.
"""

import datetime
import os
import sys
from typing import Any, Protocol


class Board(Protocol):
    def put(self, key: str, value: bytes) -> None: ...
    def wait(self, key: str, timeout: float) -> bytes: ...
    def remove(self, key: str) -> None: ...

    def claim(self, key: str, value: bytes) -> bytes:
        """Put the value unless the key has one. Returns the one that stands."""


def _prefix() -> str:
    # torchrun keeps its store across restarts.
    return f"elaunch/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/"


class TorchBoard:
    def __init__(self, store: Any) -> None:
        self._source = store
        self._prefix = _prefix()

    def put(self, key: str, value: bytes) -> None:
        self._source.set(self._prefix + key, value)

    def wait(self, key: str, timeout: float) -> bytes:
        self._source.wait([self._prefix + key], datetime.timedelta(seconds=timeout))
        return bytes(self._source.get(self._prefix + key))

    def remove(self, key: str) -> None:
        self._source.delete_key(self._prefix + key)

    def claim(self, key: str, value: bytes) -> bytes:
        return bytes(self._source.compare_set(self._prefix + key, b"", value))


class JaxBoard:
    def __init__(self, client: Any) -> None:
        self._source = client
        self._prefix = _prefix()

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


def torch_board() -> tuple[int, int, TorchBoard] | None:
    """This process's rank, the world size and the board, if it has joined a torch group."""
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_available() or not dist.is_initialized():
        return None
    store = dist.distributed_c10d._get_default_store()
    return dist.get_rank(), dist.get_world_size(), TorchBoard(store)


def jax_board() -> tuple[int, int, JaxBoard] | None:
    jax = sys.modules.get("jax")
    if jax is None or not jax.distributed.is_initialized():
        return None
    client = sys.modules["jax._src.distributed"].global_state.client
    return jax.process_index(), jax.process_count(), JaxBoard(client)
