"""Reads a safetensors file as memory-mapped arrays, without torch or JAX."""

import importlib.util
from pathlib import Path

import numpy as np
import safetensors

from elaunch.checkpoint import boxes
from elaunch.checkpoint.arrays import BlockArray, HostBlock, raw_dtype
from elaunch.checkpoint.manifest import ArrayInfo, Kind
from elaunch.protocol.errors import UsageError

_DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


def read(path: Path) -> dict[str, BlockArray]:
    # The library checks that the tensors fill the file without gaps, so their sizes give their
    # offsets. Its own arrays would be copies, and would need a framework for bf16 and fp8.
    with safetensors.safe_open(path, "numpy") as file:
        kind = _kind((file.metadata() or {}).get("format"))
        slices = {name: file.get_slice(name) for name in file.offset_keys()}
        declared = {name: (it.get_dtype(), tuple(it.get_shape())) for name, it in slices.items()}
    data = np.memmap(path, np.uint8, "r")
    offset, arrays = 8 + int.from_bytes(data[:8].tobytes(), "little"), {}
    for name, (dtype, shape) in declared.items():
        if dtype not in _DTYPES:
            raise UsageError(f"{path}: elaunch cannot import {name}, whose dtype is {dtype}")
        info = ArrayInfo(kind, _DTYPES[dtype], shape)
        values = np.ndarray(shape, raw_dtype(info.item_size), data, offset)
        arrays[name] = BlockArray(info, [HostBlock(boxes.whole(shape), None, values)])
        offset += info.size
    return dict(sorted(arrays.items()))


def _kind(writer: str | None) -> Kind:
    """Choose what a load without `like` returns."""
    if writer in ("np", "flax") or importlib.util.find_spec("torch") is None:
        return "numpy"
    return "torch"
