"""XLA's timeouts are lifted with just the flags that every installed build of XLA knows."""

import os
import subprocess
import sys

import pytest

from elaunch.frameworks.jax import xla_flags
from elaunch.frameworks.private_apis import version_of

ALL = (*xla_flags.CPU_FLAGS, *xla_flags.GPU_FLAGS)


@pytest.fixture(autouse=True)
def own_flags(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "")


def lifted():
    warning = xla_flags.lift_timeouts(7200)
    return [flag for flag in ALL if f"--{flag}=7200" in os.environ["XLA_FLAGS"].split()], warning


def test_this_jaxlib_gets_each_flag_that_it_has_and_starts_with_them():
    flags, warning = lifted()
    libraries = xla_flags._jaxlib().libraries
    assert flags == [f for f in ALL if any(xla_flags.has_flag(each, f) for each in libraries)]
    assert set(flags) >= set(ALL if version_of("jaxlib.version") >= (0, 8, 2) else ALL[2:])
    assert (warning is None) == (len(flags) == len(ALL))
    subprocess.run([sys.executable, "-c", "import jax; jax.numpy.ones(1) + 1"], check=True)


def test_a_flag_that_libtpu_lacks_is_left_out(tmp_path, monkeypatch):
    known, other = xla_flags.GPU_FLAGS
    (tmp_path / "libtpu.so").write_bytes(f"\0{known}\0field_of_{other}\0".encode())
    monkeypatch.setenv("TPU_LIBRARY_PATH", str(tmp_path / "libtpu.so"))
    monkeypatch.delenv("JAX_PLATFORMS")
    assert lifted() == ([known], None)


def test_the_users_own_value_stays(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", own := f"--{ALL[-1]}=5")
    assert ALL[-1] not in lifted()[0]
    assert os.environ["XLA_FLAGS"].startswith(own)
