"""NumPy arrays."""

import functools
from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from elaunch.checkpoint import boxes, dtypes
from elaunch.checkpoint.arrays.blocks import Block, HostBlock, Target, info_of
from elaunch.checkpoint.errors import CheckpointError
from elaunch.checkpoint.manifest import ArrayInfo


@functools.cache
def name_of(dtype: np.dtype[Any]) -> str:
    plain = dtype.isnative and not dtypes.is_numpy_only(dtype.name)
    name = dtype.name if plain else dtype.str
    if not dtypes.item_size(name):
        raise TypeError(f"an array of dtype {dtype}")
    return name


@functools.cache
def dtype_of(name: str) -> np.dtype[Any]:
    try:
        return np.dtype(name)
    except TypeError:
        pass
    try:
        import ml_dtypes

        extended: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    except (ImportError, AttributeError):
        raise CheckpointError(f"NumPy needs a recent ml_dtypes package to hold {name}") from None
    return extended


def describe(array: NDArray[Any]) -> ArrayInfo:
    if type(array).__name__ == "MaskedArray":
        raise TypeError("a masked array; store its data and its mask")
    return info_of("numpy", name_of(array.dtype), array.shape)


def identity(array: NDArray[Any]) -> Hashable | None:
    return id(array) if array.flags.writeable else None


def is_split(array: NDArray[Any]) -> bool:
    return False


def blocks(array: NDArray[Any]) -> list[Block]:
    return [HostBlock(boxes.whole(array.shape), None, array)]


def target_like(array: NDArray[Any], info: ArrayInfo) -> Target:
    if not array.flags.writeable:
        return new_target(info, None)
    return Target(blocks(array), lambda: array)


def new_target(info: ArrayInfo, beside: Any) -> Target:
    return target_like(np.empty(info.shape, dtype_of(info.dtype)), info)
