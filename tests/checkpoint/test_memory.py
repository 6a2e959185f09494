"""Saving and loading take a fixed amount of memory beyond the state."""

import json
import subprocess
import sys

from harness import environment, workload


def extra_mib(folder, url, *cases, **env):
    command = [sys.executable, workload("peak_memory"), str(url), *cases]
    return json.loads(subprocess.check_output(command, env=environment(folder, **env), timeout=300))


def test_every_layout_streams_in_64_mib(tmp_path):
    cases = ("torch", "transposed", "torch-device", "optimizer", "jax", "jax-device", "export")
    measured = extra_mib(tmp_path, tmp_path, *cases)
    assert {case: mib for case, mib in measured.items() if max(mib) > 64} == {}
    assert measured.keys() == set(cases)


def test_the_measure_sees_a_copy(tmp_path):
    assert min(extra_mib(tmp_path, tmp_path, "control")["control"]) > 200
