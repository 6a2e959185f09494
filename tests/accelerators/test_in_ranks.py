"""Real torch and JAX beside accelerators that are faked, and that fail."""

import os
import signal
import subprocess
import sys

import pynvml
import pytest

import fake_hardware
from elaunch.frameworks import devices
from elaunch.protocol.errors import DeviceError
from elaunch.system.accelerators.interface import Accelerator
from harness import ELAUNCH, PATIENCE, ROOT, environment, free_port, notes, run_ranks, workload

NO_CUDA = "raise RuntimeError('cuInit(0) failed: CUDA_ERROR_UNKNOWN')"
# With its connection to an agent that is not there, a rank prints its warnings.
PROLOGUE = """
import os, sys, fake_hardware
from elaunch.protocol.errors import DeviceError
from elaunch.worker.link import this_rank
fake_hardware.install_nvml(lambda: fake_hardware.gpus(2))
def outcome(call):
    try:
        return str(call())
    except DeviceError as error:
        return str(error)
"""


def search_path(*folders):
    folders = (*folders, ROOT / "tests", os.environ.get("PYTHONPATH"))
    return os.pathsep.join(map(str, filter(None, folders)))


def python(folder, code, **env):
    variables = environment(folder, PYTHONPATH=search_path(folder), **env)
    variables.pop("CUDA_VISIBLE_DEVICES", None)
    command, options = [sys.executable, "-c", PROLOGUE + code], {"text": True, "cwd": folder}
    done = subprocess.run(command, env=variables, capture_output=True, timeout=PATIENCE, **options)
    assert done.returncode == 0, done.stderr
    return done


class Link(list):
    warn_once = send = list.append


@pytest.mark.parametrize(
    ("gpus", "visible", "earlier", "strict", "raises", "words"),
    [
        (2, None, "", True, True, "the node has 2 NVIDIA GPUs. Run `elaunch doctor`"),
        (2, None, "", False, False, "the node has 2 NVIDIA GPUs"),
        (2, "2", "", True, True, "CUDA_VISIBLE_DEVICES=2 names none of the node's 2"),
        (2, "", "", True, False, None),
        (2, "NoDevFiles", "jax", True, False, None),
        (2, "", "torch", False, False, None),
        (2, "", "torch", True, True, "an earlier attempt ran on an accelerator"),
        (0, None, "jax,torch", False, True, "an earlier attempt ran on an accelerator"),
        (0, None, "", True, False, None),
        ("on the bus", None, "", True, False, "no driver shows the 1 NVIDIA GPU"),
        ("broken", None, "", True, True, "NVIDIA's driver does not work"),
    ],
)
def test_when_falling_back_to_the_cpu_is_allowed(
    tmp_path, monkeypatch, gpus, visible, earlier, strict, raises, words
):
    monkeypatch.setattr(Accelerator.__init__, "__defaults__", (tmp_path,))
    cards = fake_hardware.gpus(gpus) if isinstance(gpus, int) else []
    fake_hardware.install_nvml(lambda: cards, assign=monkeypatch.setattr)
    if gpus == "on the bus":
        fake_hardware.add_pci(tmp_path, "0000:01:00.0", "0x10de", "0x2330", "0x030200")
    elif gpus == "broken":
        fake_hardware.break_nvml(pynvml.NVML_ERROR_UNKNOWN, monkeypatch.setattr)
    monkeypatch.setenv("ELAUNCH_ACCELERATED", earlier)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    link = Link()
    if raises:
        with pytest.raises(DeviceError, match=words):
            devices.check_fallback(link, "torch", ["nvidia"], strict)
    else:
        devices.check_fallback(link, "torch", ["nvidia"], strict)
        assert [words in warning for warning in link] == [True] * bool(words)


def test_torch_without_cuda(tmp_path):
    code = """
import mmap, torch
from elaunch.frameworks.torch import devices
from elaunch.frameworks.torch.runtime import FRAMEWORK

# A failed start in a template: the driver is loaded, and torch marks each later fork as bad.
parent = os.getpid()
torch.cuda._is_in_bad_fork = lambda: failed and os.getpid() != parent
failed = True
print(FRAMEWORK.fork_hazard())
with open("libcuda.so.1", "r+b") as file:
    driver = mmap.mmap(file.fileno(), 0)
print(FRAMEWORK.fork_hazard())
failed = False
print(FRAMEWORK.fork_hazard())

fake_hardware.install_cuda(torch, devices=0)
print(outcome(lambda: devices.choose(torch, this_rank())))
dict(FRAMEWORK.hooks(this_rank(), None, lambda _: None))["torch"](torch)
os.environ["ELAUNCH_ACCELERATED"] = "torch"
print(outcome(torch.cuda.is_available))
"""
    (tmp_path / "libcuda.so.1").write_text("a driver")
    *hazards, with_api, unchanged = python(tmp_path, code).stdout.splitlines()
    assert hazards == ["None", "starts CUDA, or tries to", "None"]
    assert with_api.startswith("torch finds only the CPU, but the node has 2 NVIDIA GPUs")
    assert "an earlier attempt ran on an accelerator" in unchanged


def test_jax_whose_cuda_plugin_fails(tmp_path):
    code = """
import elaunch, jax
from elaunch.frameworks.jax import group
from elaunch.frameworks.jax.runtime import FRAMEWORK
from jax._src import hardware_utils

hardware_utils.has_visible_nvidia_gpu = lambda: True
print(FRAMEWORK.fork_hazard())
try:
    jax.devices()
except RuntimeError:
    print(FRAMEWORK.fork_hazard())

jax.config.update("jax_platforms", None)
group.adapt(jax, this_rank(), None)
os.environ["ELAUNCH_ACCELERATED"] = "jax"
print(outcome(lambda: jax.numpy.ones(1)))
del os.environ["ELAUNCH_ACCELERATED"]
print(outcome(lambda: elaunch.init("jax")))
jax.config.update("jax_platforms", "cpu")
print(elaunch.init("jax").device.platform)
"""
    fake_hardware.add_jax_plugin(tmp_path, NO_CUDA)
    done = python(tmp_path, code, JAX_PLATFORMS="cuda")
    *hazards, unchanged, with_api, on_purpose = done.stdout.splitlines()
    assert "cuInit(0) failed" in done.stderr
    assert hazards == ["None", "tries to start JAX's back end"]
    assert with_api.startswith("jax finds only the CPU, but the node has 2 NVIDIA GPUs")
    assert "an earlier attempt ran on an accelerator" in unchanged
    assert on_purpose == "cpu"


@pytest.mark.slow
def test_the_group_on_gpus_is_called_nccl_and_has_subgroups_on_gloo(tmp_path):
    code = """
import os, elaunch, fake_hardware, torch, torch.distributed as dist
from torch.distributed import get_backend

fake_hardware.install_cuda(torch, devices=2)
job = elaunch.init("torch")
assert job.device == torch.device("cuda", job.rank)
# With one, a rank outside a new group would split NCCL's communicator, alone.
assert dist.group.WORLD.bound_device_id is None
own = [dist.new_group([rank], backend="gloo") for rank in range(2)][job.rank]
both = dist.new_group([0, 1])
assert [get_backend(), dist.get_backend(both), dist.get_backend(own)] == ["nccl", "nccl", "gloo"]
assert dist.get_backend_config(both) == "cpu:gloo,cuda:nccl"
value = torch.ones(1)
for group in (None, both, own):
    dist.all_reduce(value, group=group)
assert value.item() == 4
# gloo's thread may still be releasing the tensor, which aborts a Python that is shutting down.
os._exit(0)
"""
    run_ranks(tmp_path, 2, "-c", code, PYTHONPATH=search_path())


def faked_node(folder, gpus):
    """Variables with which every process sees as many GPUs as the file `gpus` says."""
    cards = f"lambda: fake_hardware.gpus(int(open({str(folder / 'gpus')!r}).read()))"
    site = f"import fake_hardware\nfake_hardware.install_nvml({cards})"
    fake_hardware.write(folder, {"gpus": gpus, "site/sitecustomize.py": site})
    return {"PYTHONPATH": search_path(folder / "site", ROOT / "tests/workloads")}


@pytest.mark.slow
def test_a_run_survives_cuda_that_fails_and_a_gpu_that_is_gone_for_a_while(launcher):
    script = """
import pathlib, elaunch, fake_hardware, torch
from script import ATTEMPT, RANK, rank_fault, note

if ATTEMPT == 2 and RANK == 1:
    pathlib.Path("gpus").write_text("1")
fake_hardware.install_cuda(torch, {(1, 1): 0, (2, 1): 1}.get((ATTEMPT, RANK), 2))
job = elaunch.init("torch")
note("joined", device=job.device.type)
state = job.restore({"step": 0})
for step in job.steps(6):
    torch.distributed.all_reduce(torch.ones(1))
    rank_fault(step)
    job.commit(state)
"""
    (launcher.folder / "train.py").write_text(script)
    env = faked_node(launcher.folder, 2)
    run = launcher.start("workers.per_node=gpu", "train.py", RANK_FAULTS="kill 0 3", **env)
    run.until(lambda: "it shows 1 NVIDIA GPU, and had 2 at the launch" in run.output)
    fake_hardware.write(launcher.folder, {"gpus.new": 2})
    (launcher.folder / "gpus.new").rename(launcher.folder / "gpus")
    blame = [(kind, ranks) for kind, ranks, _ in run.finish().blame()]
    assert blame == [("crash", [0]), ("device", [1]), ("device", [1])]
    assert "an earlier attempt ran on an accelerator" in run.output
    assert [note["device"] for note in run.notes("joined")] == ["cuda"] * 4


@pytest.mark.drill
def test_a_node_that_has_lost_a_gpu_is_left_out_and_asks_to_be_replaced(launcher):
    words = (f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--nnodes=1:2", "checkpoint.url=store")
    words += ("nodes.silence=60s", "nodes.gather=60s", workload("weighted_job"))
    head, other = (
        launcher.run(
            [ELAUNCH, f"run.dir=run{rank or ''}", f"--node-rank={rank}", *words],
            ELAUNCH_TOKEN="0123456789abcdef" * 2,
            CUDA_VISIBLE_DEVICES="GPU-11",
            **faked_node(launcher.folder / f"node{rank}", 2),
        )
        for rank in range(2)
    )
    steps = head.until(lambda: [n for n in head.notes("step") if n["rank"] == 1])
    fake_hardware.write(launcher.folder, {"node1/gpus": 1})
    os.kill(steps[0]["pid"], signal.SIGKILL)
    head.until(lambda: head.notes("step")[-1]["world"] == 1)
    assert "it shows 0 NVIDIA GPUs, and had 1 at the launch" in other.finish(75).output
    assert head.process.poll() is None


@pytest.mark.slow
def test_jax_resumes_when_its_process_index_is_not_the_rank(launcher):
    """As on a TPU slice, where the index follows the wiring."""
    script = f"""
import os, runpy, jax
from script import RANK, note

jax.distributed.initialize(process_id=1 - RANK)
note("index", index=jax.process_index())
runpy.run_path({workload("jax_job")!r})
"""
    (launcher.folder / "train.py").write_text(script)
    env = {"PYTHONPATH": search_path(ROOT / "tests/workloads"), "RANK_FAULTS": "kill 1 8"}
    words = ("workers.per_node=2", "checkpoint.every=2", "train.py", 12)
    run = launcher.start(*words, PACE=0.1, **env).finish()
    assert {(note["rank"], note["index"]) for note in run.notes("index")} == {(0, 1), (1, 0)}
    assert run.blame() == [("crash", [1], 8)]
    assert "(memory)" in run.output

    plain = launcher.folder / "plain"
    run_ranks(plain, 2, workload("jax_job"), "12")
    assert len({note["digest"] for note in (*run.notes("end"), *notes(plain, "end"))}) == 1
