"""Finds NaN and infinities in raw bytes, without converting the bytes to floats."""

import enum
import fnmatch
from typing import TypeAlias

import msgspec
import numpy as np

from elaunch.checkpoint.tree_nodes import RUNTIME


class NonFiniteValue(enum.IntFlag):
    NAN = 1
    PLUS_INFINITY = 2
    MINUS_INFINITY = 4


# `NonFiniteValue` flags by array name. Finite arrays are left out.
NonFiniteArrays: TypeAlias = dict[str, int]

# dtype: (bytes in one real number, the bits of +infinity, or of the first NaN if it has none)
_FLOATS = {
    "float16": (2, 0x7C00),
    "bfloat16": (2, 0x7F80),
    "float32": (4, 0x7F80_0000),
    "float64": (8, 0x7FF0 << 48),
    "complex32": (2, 0x7C00),
    "complex64": (4, 0x7F80_0000),
    "complex128": (8, 0x7FF0 << 48),
    "float8_e5m2": (1, 0x7C),
    "float8_e4m3fn": (1, 0x7F),
}


INFINITIES = NonFiniteValue.PLUS_INFINITY | NonFiniteValue.MINUS_INFINITY


class AllowedNonFinite(msgspec.Struct, frozen=True):
    """The non-finite values that a job's state is allowed to hold."""

    known: NonFiniteArrays  # Keyed by path.
    exempt: tuple[str, ...]  # Glob patterns of paths.

    def unexpected(self, non_finite: NonFiniteArrays) -> NonFiniteArrays:
        return {
            name: unexpected
            for name, found in non_finite.items()
            if (unexpected := found & ~self.known.get(path_of(name), 0))
            # A loss scaler expects non-finite gradients, and metrics are reset to infinities.
            and f"{RUNTIME}/" not in name
            and not any(_within(path_of(name), pattern) for pattern in self.exempt)
        }


def path_of(name: str) -> str:
    """Return an array's name without its rank suffix, which a resize would change."""
    return name.rpartition("@rank")[0] or name


def _within(path: str, pattern: str) -> bool:
    return any(fnmatch.fnmatchcase(path, each) for each in (pattern, f"{pattern.rstrip('/')}/*"))


def can_be_non_finite(dtype: str) -> bool:
    return dtype in _FLOATS


def record(non_finite: NonFiniteArrays, array: str, found: int) -> None:
    """Add what was found in one part of an array to what is known about the array."""
    if found:
        non_finite[array] = non_finite.get(array, 0) | found


def find_non_finite(data: memoryview, dtype: str) -> int:
    """Return `NonFiniteValue` flags. A NaN hides an infinity that has the same sign bit."""
    if dtype not in _FLOATS or not data.nbytes:
        return 0
    size, limit = _FLOATS[dtype]
    # When floats of one sign are read as integers, they keep their order. Infinity comes after all
    # finite values, and NaN comes last.
    positive = int(np.maximum.reduce(np.frombuffer(data, f"<i{size}")))
    negative = int(np.maximum.reduce(np.frombuffer(data, f"<u{size}"))) - (1 << 8 * size - 1)
    found = 0
    for highest, infinity in (
        (positive, NonFiniteValue.PLUS_INFINITY),
        (negative, NonFiniteValue.MINUS_INFINITY),
    ):
        if highest >= limit:
            found |= (
                infinity if highest == limit and dtype != "float8_e4m3fn" else NonFiniteValue.NAN
            )
    return int(found)
