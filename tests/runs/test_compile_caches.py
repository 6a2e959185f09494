"""Compiled programs outlive an attempt, and a cache entry that a kill cut short is rebuilt."""

import shutil
import subprocess
import sys

import pytest

from harness import WORKLOADS

JAX = """
import os, pathlib, jax
from script import ATTEMPT, RANK, rank_fault, note
hits = []
jax.monitoring.register_event_listener(lambda name, **_: hits.append(name.endswith("cache_hits")))
jax.distributed.initialize()
value = jax.jit(lambda x: x * 3 + 1)(2.0)
note("ran", attempt=ATTEMPT, hits=sum(hits), value=float(value))
board = jax._src.distributed.global_state.client
board.wait_at_barrier("compiled", 100_000)
if (RANK, ATTEMPT) == (0, 1):
    for entry in pathlib.Path(os.environ["JAX_COMPILATION_CACHE_DIR"]).iterdir():
        os.truncate(entry, entry.stat().st_size // 2)
rank_fault("end")
"""

TORCH = """
import torch
from script import note
note("ran", value=float(torch.compile(lambda x: (x * 3 + 1).sum())(torch.ones(4))))
"""

# This compiler is killed with its rank, halfway through writing the first kernel.
COMPILER = """#!/bin/bash
g++ "$@" || exit
output=$(grep -oP -- '-o \\K\\S+\\.main\\.so\\S*' <<< "$*") || exit 0
mkdir "$NOTES/torn" 2>/dev/null || exit 0
truncate --size 5000 "$output"
kill -9 0
"""


@pytest.mark.core
@pytest.mark.slow
def test_every_jax_rank_finds_its_programs_again_and_torn_ones_are_replaced(launcher):
    (launcher.folder / "train.py").write_text(JAX)
    words = ("workers.per_node=2", "restart.max=3", "train.py")
    run = launcher.start(*words, RANK_FAULTS="kill 0 end," * 3, PYTHONPATH=WORKLOADS).finish()
    seen = sorted((each["attempt"], each["hits"], each["value"]) for each in run.notes("ran"))
    assert seen == [(attempt, attempt % 2, 7.0) for attempt in range(4) for _ in range(2)]
    assert "compilation cache" not in run.output


@pytest.mark.drill
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_a_kernel_that_was_half_linked_is_built_again(launcher):
    compiler, cache = launcher.folder / "g++", launcher.folder / "inductor"
    compiler.write_text(COMPILER)
    compiler.chmod(0o755)
    (launcher.folder / "train.py").write_text(TORCH)
    env = {"CXX": compiler, "TORCHINDUCTOR_CACHE_DIR": cache, "PYTHONPATH": WORKLOADS}
    run = launcher.start("restart.max=1", "train.py", **env)
    assert run.process.wait(500) == 0, run.output
    assert (run.folder / "notes/torn").exists()
    assert [each["value"] for each in run.notes("ran")] == [16.0]
    assert len(run.blame()) == 1


BUILDER = """
import os, sys
from elaunch import frameworks
from elaunch.frameworks.imports import after_imports
after_imports(frameworks.get("torch").build_hooks())
from torch.utils import cpp_extension

def compile_extension(**_):
    print("building", flush=True)
    sys.stdin.readline()

# Only the compiler's part is stood in for.
cpp_extension._write_ninja_file_and_build_library = compile_extension
print("imported", flush=True)
sys.stdin.readline()
cpp_extension._import_module_from_library = lambda *_: print("loaded", flush=True)
cpp_extension.load("kernel", ["kernel.cpp"], build_directory=".")
"""


@pytest.mark.slow
@pytest.mark.core
def test_an_extension_whose_builder_was_killed_is_built_by_another(tmp_path):
    (tmp_path / "kernel.cpp").touch()
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    first, second = (
        subprocess.Popen([sys.executable, "-c", BUILDER], cwd=tmp_path, **options) for _ in range(2)
    )
    try:
        first.stdin.write("\n")
        assert [first.stdout.readline() for _ in range(2)] == ["imported\n", "building\n"]
        assert (tmp_path / "lock").exists()
        second.stdin.write("\n")
        assert second.stdout.readline() == "imported\n"
        first.kill()
        assert second.communicate("\n", timeout=60)[0] == "building\nloaded\n"
    finally:
        for builder in (first, second):
            builder.kill()
            builder.wait()
