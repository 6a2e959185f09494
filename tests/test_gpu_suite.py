"""The command that runs the GPU tests, as far as a machine without a GPU can show."""

import os
import subprocess
import sys
import tarfile

import pytest

from harness import ROOT


def gpu_tests(out, *words):
    variables = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": "-1"}
    del variables["JAX_NUM_CPU_DEVICES"]
    command = [ROOT / "tests/gpu/run", f"--out={out}", *words]
    return subprocess.run(command, env=variables, capture_output=True, text=True)


def test_without_a_gpu_it_says_that_it_did_not_run(tmp_path):
    done = gpu_tests(tmp_path)
    assert (done.returncode, done.stdout[:12]) == (3, "DID NOT RUN:"), done.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.drill
@pytest.mark.timeout(3600)
def test_the_rehearsal_goes_through_and_says_what_it_was(tmp_path):
    done = gpu_tests(tmp_path, "--rehearse")
    assert done.returncode == 0, done.stdout + done.stderr
    summary = (tmp_path / "summary.txt").read_text()
    assert summary.splitlines()[-1].startswith("ONLY A REHEARSAL")
    assert all(word in summary for word in ("Recovery under torchrun", "async_save"))
    with tarfile.open(tmp_path / "cases.tar.gz") as archive:
        assert "cases/hung_kernel/launch/run/incidents/0/stacks.txt" in archive.getnames()
