"""The element types that a checkpoint can hold, by the names that the manifest uses."""

import re

# name: (bytes per element, safetensors' name for it if it has one)
_KNOWN: dict[str, tuple[int, str | None]] = {
    "bool": (1, "BOOL"),
    **{f"int{8 * size}": (size, f"I{8 * size}") for size in (1, 2, 4, 8)},
    **{f"uint{8 * size}": (size, f"U{8 * size}") for size in (1, 2, 4, 8)},
    **{f"float{8 * size}": (size, f"F{8 * size}") for size in (2, 4, 8)},
    "bfloat16": (2, "BF16"),
    "complex32": (4, None),
    "complex64": (8, "C64"),
    "complex128": (16, None),
    "float8_e4m3fn": (1, "F8_E4M3"),
    "float8_e5m2": (1, "F8_E5M2"),
    "float8_e8m0fnu": (1, "F8_E8M0"),
    **dict.fromkeys(
        ("float8_e3m4", "float8_e4m3", "float8_e4m3fnuz", "float8_e4m3b11fnuz", "float8_e5m2fnuz"),
        (1, None),
    ),
    **dict.fromkeys(("float4_e2m1fn", "float4_e2m1fn_x2", "int4", "uint4"), (1, None)),
}

# NumPy's own spelling, for what only it has: big-endian numbers, strings and times.
_NUMPY_ONLY = re.compile(
    r">[iuf](?P<real>[248])|>c(?P<complex>8|16)"
    r"|\|S(?P<bytes>[1-9]\d{0,5})|[<>]U(?P<chars>[1-9]\d{0,5})"
    r"|[<>][Mm](?P<time>8)(\[([YMWDhms]|[munp]s)\])?",
    re.ASCII,
)


def item_size(dtype: str) -> int:
    """Bytes per element, or 0 for a type that cannot be stored."""
    if dtype in _KNOWN:
        return _KNOWN[dtype][0]
    match = _NUMPY_ONLY.fullmatch(dtype)
    if match is None:
        return 0
    if match["chars"]:
        return 4 * int(match["chars"])
    return int(match["real"] or match["complex"] or match["bytes"] or match["time"])


def is_numpy_only(dtype: str) -> bool:
    return dtype not in _KNOWN


def as_safetensors(dtype: str, shape: tuple[int, ...]) -> tuple[str, tuple[int, ...]]:
    """The dtype and shape to declare in a file. What safetensors lacks is declared as bytes."""
    name = _KNOWN.get(dtype, (0, None))[1]
    return (name, shape) if name else ("U8", (*shape, item_size(dtype)))
