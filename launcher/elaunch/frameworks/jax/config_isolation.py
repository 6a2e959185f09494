"""Isolates elaunch's own copies and small JAX programs from the script's JAX settings.

A setting may be global or local to the script's thread, and elaunch works in several threads. So
each piece of work sets every setting that affects it.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import jax.experimental
import numpy as np

from elaunch.frameworks.jax import private_apis as apis
from elaunch.frameworks.private_apis import attach

T = TypeVar("T")

_DEFAULTS = {
    "disable_jit": False,
    "no_tracing": False,
    "no_execution": False,
    "log_compiles": False,
    "explain_cache_misses": False,
    "debug_key_reuse": False,
    "numpy_rank_promotion": "allow",
    "numpy_dtype_promotion": "standard",
}
_SETTINGS = [(getattr(jax, name), to) for name, to in _DEFAULTS.items() if hasattr(jax, name)]
_enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64  # moved in 0.8


def with_default_config(work: Callable[[], T], device: Any = None, x64: bool = False) -> T:
    """Call `work` under JAX's default settings.

    Arrays that are not committed stay on `device`, and new ones are made there. With `x64`,
    64-bit types are kept, whether or not this thread has them on.
    """

    def call() -> T:
        with contextlib.ExitStack() as settings:
            for setting, value in _SETTINGS:
                settings.enter_context(setting(value))
            settings.enter_context(jax.transfer_guard("allow"))
            if not jax.sharding.get_abstract_mesh().empty:
                settings.enter_context(_without_mesh())
            if device is not None:
                settings.enter_context(jax.default_device(device))
            if x64:
                settings.enter_context(_enable_x64(True))
            return work()

    def call_unchecked() -> T:
        with jax.debug_nans(False), jax.debug_infs(False):
            return call()

    if not (jax.debug_nans.value or jax.debug_infs.value):
        return call()
    # Once these checks are turned off in a thread, they may stay off there. So use another thread.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(call_unchecked).result()


def current_mesh() -> jax.sharding.Mesh | None:
    """Return the mesh that the script has set."""
    mesh = None
    if hasattr(jax.sharding, "get_mesh"):
        mesh = jax.sharding.get_mesh()
    elif attach(apis.CURRENT_MESH):
        mesh = sys.modules["jax._src.mesh"].get_concrete_mesh()
    return None if mesh is None or mesh.empty else mesh


@contextlib.contextmanager
def _without_mesh() -> Iterator[None]:
    if hasattr(jax, "set_mesh"):
        with jax.set_mesh(jax.sharding.Mesh(np.empty((), object), ())):  # 0.8.0 refuses None
            yield
        return
    before: Any = jax.sharding.set_mesh(None)  # in 0.7.0, a plain function
    try:
        yield
    finally:
        jax.sharding.set_mesh(before)
