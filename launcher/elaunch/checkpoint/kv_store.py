"""The frameworks' own key-value stores, through which ranks pass small messages.

These carry no tensors and use no collective, so they cannot disturb the order of the job's own.
"""

import os
from typing import Protocol


class KVStore(Protocol):
    def put(self, key: str, value: bytes) -> None: ...
    def wait(self, key: str, timeout: float) -> bytes: ...
    def remove(self, key: str) -> None: ...

    def claim(self, key: str, value: bytes) -> bytes:
        """Put the value unless the key has one. Returns the one that stands."""


def key_prefix() -> str:
    # torchrun keeps its store across restarts.
    return f"elaunch/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/"
