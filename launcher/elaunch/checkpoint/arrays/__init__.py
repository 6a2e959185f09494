"""Adapters that show NumPy, torch and JAX arrays to the engine as blocks of raw elements."""

import functools
from collections.abc import Hashable
from typing import cast

import numpy as np

from elaunch.checkpoint import plugins
from elaunch.checkpoint.arrays import numpy_arrays
from elaunch.checkpoint.arrays.blocks import Adapter
from elaunch.checkpoint.manifest import Kind


def adapter_of(value: object) -> Adapter | None:
    """The adapter for an array, or None for anything else. It imports no framework."""
    if isinstance(value, np.ndarray):
        return adapter_for("numpy")
    for plugin in plugins.imported():
        if isinstance(value, plugin.array_types):
            return adapter_for(plugin.name)
    return None


def identity_of(array: object) -> Hashable | None:
    adapter = adapter_of(array)
    return adapter.identity(array) if adapter else None


@functools.cache
def adapter_for(kind: Kind) -> Adapter:
    return cast(Adapter, numpy_arrays if kind == "numpy" else plugins.module_of(kind, "arrays"))
