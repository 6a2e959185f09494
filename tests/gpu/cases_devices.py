"""Errors of the device itself, CUDA that does not start, and NVML."""

import json
import os
import re
import shutil
from pathlib import Path

from case import ON_GPU, WORKLOADS, blame, case, fired, incidents, warnings
from launches import ELAUNCH

# A GPU's line in the evidence, or in the doctor's report.
MEMORY_BY_NVML = re.compile(r"GPU \d+.*? of [\d.]+ GiB used")


def with_module(source, name):
    """Variables with which that module is found first, as an installed one."""
    site = Path("site-packages").resolve()
    site.mkdir()
    shutil.copy(WORKLOADS / f"{source}.py", site / f"{name}.py")
    return {"PYTHONPATH": f"{site}{os.pathsep}{os.environ['PYTHONPATH']}"}


def survived(run, fault, kind, cause):
    """Rank 1 was blamed once, and both ranks then trained to the end."""
    run.finish()
    assert (fired(run), blame(run)) == ([(fault, 1)], [(kind, [1])])
    (incident,) = incidents(run)
    assert cause in incident.causes
    assert [note["step"] for note in run.notes("end")] == [10, 10]
    return incident


@case(limit=60, alone=True)  # the driver reports its Xid error to every launch on this GPU
def device_side_assert(launch):
    run = launch.job("torch_training", ranks=2, STEPS=10, RANK_FAULTS="assert 1 5")
    incident = survived(run, "assert", "device", "device-assert")
    if ON_GPU:
        assert MEMORY_BY_NVML.search(incident.evidence), incident.evidence


@case(limit=60, alone=True)
def out_of_memory_torch(launch):
    run = launch.job("torch_training", ranks=2, STEPS=10, RANK_FAULTS="exhaust 1 5")
    survived(run, "exhaust", "oom", "device-out-of-memory")


@case(limit=110)  # JAX stops at its XLA_PYTHON_CLIENT_MEM_FRACTION, so others are safe
def out_of_memory_jax(launch):
    run = launch.job("jax_training", ranks=2, STEPS=10, RANK_FAULTS="exhaust 1 5")
    survived(run, "exhaust", "oom", "device-out-of-memory")


@case(each=["torch", "jax"])
def cuda_fails_to_start(launch, framework):
    """In the second attempt, which must not train on the CPU instead."""
    run = launch.job("small_job", framework, RANK_FAULTS="kill 0 5, no-cuda 0 start 1").finish()
    assert fired(run) == [("kill", 0), ("no-cuda", 0)]
    assert {note["on_gpu"] for note in run.notes("joined")} == {ON_GPU}
    if ON_GPU:
        assert blame(run) == [("crash", [0]), ("device", [0])]


@case(each=["failed", "started"])
def cuda_in_the_template(launch, outcome):
    """A library's import starts CUDA, or fails to. No rank that is forked after it has a GPU."""
    variables = with_module("eager_library", "eager") | {"CUDA_IN_TEMPLATE": outcome}
    run = launch.job("small_job", "torch", "eager", RANK_FAULTS="kill 0 5", **variables).finish()
    imports = map(json.loads, (run.folder / "imports.jsonl").read_text().splitlines())
    in_template = {each["available"] for each in imports if not each["in_rank"]}
    assert in_template == {ON_GPU and outcome == "started"}
    assert blame(run) == [("crash", [0])]
    assert [note["on_gpu"] for note in run.notes("joined")] == [ON_GPU] * 2
    if ON_GPU:
        assert "ranks import eager and all after it themselves" in run.output, warnings(run)


@case(limit=150)
def doctor(launch):
    run = launch.command("sh", "-c", '"$@" > report.json', "sh", *ELAUNCH, "doctor", "--json")
    run.until(lambda: run.process.poll() is not None)
    report = (run.folder / "report.json").read_text()
    print(report)
    checks = {check["name"]: check for check in json.loads(report)["checks"]}
    assert [name for name, check in checks.items() if check["status"] == "failure"] == []
    if ON_GPU:
        assert [checks[name]["status"] for name in ("gpus", "torch", "jax")] == ["ok"] * 3
        assert MEMORY_BY_NVML.search(checks["gpus"]["summary"])


@case()
def gpu_named_by_uuid(launch):
    """It is counted and trained on; and it is checked, which only a fault can show."""
    named = {"CUDA_VISIBLE_DEVICES": os.environ["GPU_TESTS_UUID"]}
    faulty = launch.job(
        "small_job", "torch", folder="faulty", **named | with_module("faulty_nvml", "pynvml")
    )
    sound = launch.job("small_job", "torch", ranks="gpu" if ON_GPU else 1, **named).finish()
    assert [note["on_gpu"] for note in sound.notes("joined")] == [ON_GPU]
    # A lone node has no stand-in, so the launch names the fault and goes on.
    assert "2 uncorrected ECC errors" in faulty.finish().output
    assert "ECC" not in sound.output
