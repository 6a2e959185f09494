"""Encodes as text the scalars that JSON cannot represent. Decoding uses only a fixed table."""

import base64
import datetime
import enum
import math
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from elaunch.checkpoint import manifest, plugins
from elaunch.checkpoint.arrays import dtype_name, numpy_dtype
from elaunch.checkpoint.errors import DamagedCheckpoint
from elaunch.checkpoint.tree_nodes import Node, ValueNode

FUNCTION = "function"  # Only its name is stored. A load takes the function from the live tree.


class NotAValue(Exception):
    pass


def is_plain_json(value: Any) -> bool:
    """A fast test that is true for most of the values that `encode` leaves unchanged."""
    kind = type(value)
    if kind is str:
        return bool(value.isascii())
    if kind is int or kind is float:
        return bool(abs(value) <= 2**53)
    return kind is bool or value is None


def encode(value: Any) -> Node:
    """Return the node for a scalar. Raises NotAValue for any other value."""
    match value:
        case None | bool():
            return value
        # This comes first, as some NumPy scalars are also a float or a str.
        case np.generic() if value.itemsize:
            return ValueNode("numpy", f"{dtype_name(value.dtype)} {_base64(value.tobytes())}")
        case enum.Enum():
            return encode(value.value)
        case int():
            # Past 2**53, readers that hold JSON numbers as doubles would round.
            return int(value) if abs(value) <= 2**53 else ValueNode("int", hex(value))
        case float():
            return float(value) if math.isfinite(value) else ValueNode("float", repr(float(value)))
        case str():
            return _encode_text(str(value))
        case bytes():
            return ValueNode("bytes", _base64(value))
        case bytearray():
            return ValueNode("bytearray", _base64(value))
        case complex():
            return ValueNode("complex", repr(value))
        case range():
            return ValueNode("range", f"{value.start} {value.stop} {value.step}")
        case PurePath():
            return ValueNode("path", _base64(bytes(value)))
        case datetime.datetime():
            return ValueNode("datetime", value.isoformat())
    for plugin in plugins.imported():
        if node := plugin.encode(value):
            return node
    raise NotAValue


def function_node(function: Any) -> ValueNode:
    inner = getattr(function, "func", function)  # of a functools.partial
    return ValueNode(FUNCTION, getattr(inner, "__name__", type(inner).__name__))


def decode(node: ValueNode) -> Any:
    framework = node.kind.partition(".")[0]
    decoders = plugins.get(framework).decoders if framework in plugins.FRAMEWORKS else _DECODERS
    try:
        return decoders[node.kind](node.text)
    except (KeyError, ValueError, TypeError, RuntimeError):
        raise DamagedCheckpoint(
            f"the manifest holds a malformed {node.kind[:40]!r} value"
        ) from None


def _encode_text(text: str) -> Node:
    try:
        text.encode()
    except UnicodeEncodeError:
        return ValueNode("str", _base64(text.encode(errors="surrogatepass")))
    return text


def _base64(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


def _bytes(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


def _numpy_scalar(text: str) -> Any:
    name, encoded = text.split(" ")
    data = _bytes(encoded)
    if not data or manifest.item_size(name) != len(data):
        raise ValueError(name)
    if name[1] == "U":
        return np.str_(data.decode("utf-32-le"))
    return np.frombuffer(data, numpy_dtype(name))[0]


_DECODERS: dict[str, Callable[[str], Any]] = {
    "int": lambda text: int(text, 16),
    "float": float,
    "complex": complex,
    "str": lambda text: _bytes(text).decode(errors="surrogatepass"),
    "bytes": _bytes,
    "bytearray": lambda text: bytearray(_bytes(text)),
    "range": lambda text: range(*map(int, text.split(" "))),
    "path": lambda text: Path(_bytes(text).decode(errors="surrogateescape")),
    "datetime": datetime.datetime.fromisoformat,
    "numpy": _numpy_scalar,
    FUNCTION: lambda name: None,
}
