"""The coordinator's key-value store, as a board for the ranks' messages."""

import sys
from typing import Any

from elaunch.checkpoint.board import key_prefix


class JaxBoard:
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


def jax_board() -> tuple[int, int, JaxBoard] | None:
    jax = sys.modules.get("jax")
    if jax is None or not jax.distributed.is_initialized():
        return None
    client = sys.modules["jax._src.distributed"].global_state.client
    return jax.process_index(), jax.process_count(), JaxBoard(client)
