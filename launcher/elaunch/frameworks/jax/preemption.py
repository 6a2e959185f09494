"""JAX's preemption service, which gets SIGTERM only in a script that asks it about preemption.

The service takes SIGTERM with a handler in C that only sets a flag. A script that never calls
`reached_preemption_sync_point` would ignore the signal, and use up the whole of its grace time.
"""

import contextlib
import ctypes
import signal
import sys
from collections.abc import Iterator
from typing import Any

from elaunch.frameworks.jax import private_apis as apis
from elaunch.frameworks.private_apis import attach

_SIGACTION_BYTES = 256  # more than a `struct sigaction` takes


@contextlib.contextmanager
def sigterm_on_demand() -> Iterator[None]:
    """Put this around `jax.distributed.initialize`."""
    before = _sigaction(None)
    yield

    def take_back() -> None:
        state = sys.modules["jax._src.distributed"].global_state
        if (manager := state.preemption_sync_manager) is not None:
            state.preemption_sync_manager = _SyncManager(manager, _sigaction(before))

    attach(apis.PREEMPTION, take_back)


class _SyncManager:
    def __init__(self, manager: Any, action: bytes) -> None:
        self._manager = manager
        self._action = action
        self._replaces = signal.getsignal(signal.SIGTERM)

    def reached_sync_point(self, step: int) -> Any:
        # As under plain JAX, a handler that was set later wins. elaunch's own loop sets one.
        if signal.getsignal(signal.SIGTERM) == self._replaces:
            _sigaction(self._action)
        return self._manager.reached_sync_point(step)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._manager, name)


def _sigaction(action: bytes | None) -> bytes:
    """Set SIGTERM's action, and return the one before. `signal` cannot see a handler set in C."""
    before = ctypes.create_string_buffer(_SIGACTION_BYTES)
    ctypes.CDLL(None).sigaction(int(signal.SIGTERM), action, before)
    return before.raw
