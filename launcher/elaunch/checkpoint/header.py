"""The header of a safetensors file."""

from collections.abc import Iterable

import msgspec

from elaunch.checkpoint import dtypes
from elaunch.checkpoint.manifest import MAX_HEADER_BYTES

_ALIGNMENT = 64


def encode_header(
    tensors: Iterable[tuple[str, str, tuple[int, ...], int]], metadata: dict[str, str]
) -> bytes:
    """The header for tensors, as (name, dtype, shape, bytes), that follow it in this order."""
    entries: dict[str, object] = {"__metadata__": metadata}
    offset = 0
    for name, dtype, shape, size in tensors:
        while name in entries:
            name += "~"
        declared, extent = dtypes.as_safetensors(dtype, shape)
        entries[name] = {
            "dtype": declared,
            "shape": extent,
            "data_offsets": [offset, offset + size],
        }
        offset += size
    text = msgspec.json.encode(entries)
    text += b" " * (-(len(text) + 8) % _ALIGNMENT)
    if len(text) > MAX_HEADER_BYTES:
        raise TypeError(f"{len(entries) - 1} arrays are too many for one file; stack some of them")
    return len(text).to_bytes(8, "little") + text
