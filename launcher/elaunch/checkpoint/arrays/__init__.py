"""Adapters that show NumPy, torch and JAX arrays to the engine as blocks of raw elements."""

import importlib
import sys
from collections.abc import Hashable
from typing import cast

import numpy as np

from elaunch.checkpoint.arrays.blocks import Adapter
from elaunch.checkpoint.errors import CheckpointError
from elaunch.checkpoint.manifest import Kind

_LOADED: dict[Kind, Adapter] = {}


def adapter_of(value: object) -> Adapter | None:
    """The adapter for an array, or None for anything else. It imports no framework."""
    if isinstance(value, np.ndarray):
        return adapter_for("numpy")
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return adapter_for("torch")
    if (jax := sys.modules.get("jax")) and isinstance(value, jax.Array | jax.ShapeDtypeStruct):
        return adapter_for("jax")
    return None


def identity_of(array: object) -> Hashable | None:
    adapter = adapter_of(array)
    return adapter.identity(array) if adapter else None


def adapter_for(kind: Kind) -> Adapter:
    if kind not in _LOADED:
        try:
            module = importlib.import_module(f"{__name__}.of_{kind}")
        except ModuleNotFoundError as error:
            raise CheckpointError(
                f"the checkpoint holds {kind} arrays, and {error.name} is not installed; "
                f"install it, or pass `like` with arrays of another kind"
            ) from None
        _LOADED[kind] = cast(Adapter, module)
    return _LOADED[kind]
