"""The scan for non-finite numbers agrees with the arithmetic."""

import ml_dtypes
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from elaunch.checkpoint.finite import NonFiniteValue, find_non_finite

DTYPES = ["float16", "bfloat16", "float32", "float64", "float8_e5m2", "float8_e4m3fn"]


@given(st.sampled_from(DTYPES), st.lists(st.floats() | st.floats(-9, 9), max_size=6))
def test_the_scan_finds_what_is_there_and_nothing_else(name, values):
    with np.errstate(all="ignore"):
        array = np.array(values).astype(getattr(ml_dtypes, name, name))
        wide = array.astype(np.float64)
    found = find_non_finite(memoryview(array.tobytes()), name)
    assert bool(found & NonFiniteValue.NAN) == np.isnan(wide).any()
    if not found & NonFiniteValue.NAN:
        assert bool(found & NonFiniteValue.PLUS_INFINITY) == np.isposinf(wide).any()
        assert bool(found & NonFiniteValue.MINUS_INFINITY) == np.isneginf(wide).any()


def test_complex_numbers_are_scanned_and_integers_are_not():
    assert find_non_finite(memoryview(np.complex64([1, complex(0, np.nan)]).tobytes()), "complex64")
    assert not find_non_finite(memoryview(np.int32([-1, 2**31 - 1]).tobytes()), "int32")
