"""Importing torch and JAX, and comparing the devices that each sees with the node's."""

import importlib.util
import os
from collections.abc import Iterator
from dataclasses import dataclass

from elaunch.doctor import versions
from elaunch.doctor.results import Check, Devices, Message, Result, failure, ok, warning
from elaunch.text import count

NAMES = ("torch", "jax")

_IMPORT_LIMIT = 120.0  # from a cold network disk, it takes that long
_TRIALS = {"torch": "print(torch.cuda.is_available())", "jax": "print(jax.devices())"}


@dataclass(frozen=True)
class Build:
    version: str
    libraries: tuple[str, ...]  # each with its version
    cuda: int | None  # the major version that it was built for
    gpus: int = 0
    tpus: int = 0


def is_installed(name: str) -> bool:
    found = importlib.util.find_spec(name)
    return bool(found and found.origin)  # an uninstall can leave an empty folder


def check(name: str, hardware: Devices) -> Check:
    """It tells of its Devices only if the framework works."""

    def body() -> Iterator[Message]:
        build = _torch() if name == "torch" else _jax()
        result = judge(name, build, hardware)
        if result.status != "failure":
            yield Devices(build.gpus, build.tpus)
        yield result

    fix = (
        f"see the whole error with `python -X faulthandler -c 'import {name}; {_TRIALS[name]}'`; "
        f"`pip install --force-reinstall {name}` mends a broken install"
    )
    if name == "jax" and hardware.tpus:
        fix += ". A TPU serves one process at a time, and a slice starts only on all of its hosts"
    return Check(name, body, fix, _IMPORT_LIMIT)


def judge(name: str, build: Build, hardware: Devices) -> Result:
    found = count(build.gpus, "GPU") if build.gpus else "only the CPU"
    found = count(build.tpus, "TPU device") if build.tpus else found
    summary = f"{', '.join([build.version, *build.libraries])}; sees {found}"
    chosen = os.environ.get("JAX_PLATFORMS") if name == "jax" else None
    unused = (hardware.gpus and not build.gpus) or (
        name == "jax" and hardware.tpus and not build.tpus
    )
    if unused and chosen == "cpu":
        return warning(name, f"{summary}, since JAX_PLATFORMS=cpu", "unset JAX_PLATFORMS")
    if hardware.gpus and not build.gpus:
        return _without_gpus(name, summary, build, hardware)
    if unused:
        return warning(name, f"{summary}, but the node has a TPU", "pip install 'jax[tpu]'")
    for wanted in versions.requirements(name):
        if wanted.name == name and (misfit := versions.misfit(wanted, build.version)):
            return warning(name, f"{misfit}; sees {found}", versions.pip_install(wanted))
    return ok(name, summary)


def _without_gpus(name: str, summary: str, build: Build, hardware: Devices) -> Result:
    summary += f", but the node has {count(hardware.gpus, 'GPU')}"
    install = f"pip install --upgrade 'jax[cuda{hardware.cuda}]'"
    if name == "torch":
        install = f"install torch's build for CUDA {hardware.cuda}, as pytorch.org/get-started says"
    if build.cuda is None:
        # No failure: a CPU build of one framework often loads the data for the other.
        return warning(name, f"{summary}: this build is for the CPU only", install)
    if hardware.cuda and build.cuda > hardware.cuda:
        summary += f": the driver runs CUDA {hardware.cuda}, and this build needs {build.cuda}"
        return failure(name, summary, f"upgrade NVIDIA's driver, or {install}")
    fix = "check CUDA_VISIBLE_DEVICES, and that LD_LIBRARY_PATH holds no other CUDA; "
    fix += f"`python -c 'import {name}; {_TRIALS[name]}'` shows the reason"
    return failure(name, summary, fix)


def _torch() -> Build:
    import torch

    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    # A build with no kernels for a GPU still counts it.
    torch.ones(2, device="cuda" if gpus else "cpu").sum().item()
    cuda = torch.version.cuda
    libraries = [f"CUDA {cuda}"] if cuda else []
    if torch.distributed.is_available() and torch.distributed.is_nccl_available():
        libraries.append(f"NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}")
    major = int(cuda.partition(".")[0]) if cuda else None
    return Build(str(torch.__version__), tuple(libraries), major, gpus)


def _jax() -> Build:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # a job may be using the GPUs
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    import jax
    import jaxlib.version

    (jax.numpy.ones(2) + 1).block_until_ready()
    kinds = [device.platform for device in jax.local_devices()]
    libraries = [f"jaxlib {jaxlib.version.__version__}"]
    cuda = next((major for major in (13, 12) if versions.installed(f"jax-cuda{major}-pjrt")), None)
    if cuda:
        libraries.append(f"CUDA {cuda}")
    for label, package in (("NCCL", f"nvidia-nccl-cu{cuda}"), ("libtpu", "libtpu")):
        if version := versions.installed(package):
            libraries.append(f"{label} {version}")
    return Build(jax.__version__, tuple(libraries), cuda, kinds.count("gpu"), kinds.count("tpu"))
