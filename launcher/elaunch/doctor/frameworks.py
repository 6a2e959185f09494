"""Checks that torch and JAX can be imported, and that each sees the node's devices."""

import importlib.util
import os
from collections.abc import Iterator

from elaunch import frameworks
from elaunch.doctor import versions
from elaunch.doctor.results import (
    Check,
    CheckMessage,
    CheckResult,
    FoundDevices,
    failure,
    ok,
    warning,
)
from elaunch.frameworks.interface import FrameworkBuild
from elaunch.protocol.text import count

NAMES = ("torch", "jax")

_IMPORT_LIMIT = 120.0  # an import from a cold network disk can take this long


def is_installed(name: str) -> bool:
    found = importlib.util.find_spec(name)
    return bool(found and found.origin)  # an uninstall can leave an empty folder


def check(name: str, hardware: FoundDevices) -> Check:
    """The check reports its FoundDevices only if the framework works."""

    def body() -> Iterator[CheckMessage]:
        build = frameworks.get(name).inspect_build()
        result = judge(name, build, hardware)
        if result.status != "failure":
            yield FoundDevices(build.gpus, build.tpus)
        yield result

    code = frameworks.get(name).device_test
    fix = (
        f"see the whole error with `python -X faulthandler -c '{code}'`; "
        f"`pip install --force-reinstall {name}` fixes a broken install"
    )
    if name == "jax" and hardware.tpus:
        fix += ". A TPU serves one process at a time, and a slice starts only on all of its hosts"
    return Check(name, body, fix, _IMPORT_LIMIT)


def judge(name: str, build: FrameworkBuild, hardware: FoundDevices) -> CheckResult:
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
        if wanted.name == name and (problem := versions.version_problem(wanted, build.version)):
            return warning(name, f"{problem}; sees {found}", versions.pip_install(wanted))
    return ok(name, summary)


def _without_gpus(
    name: str, summary: str, build: FrameworkBuild, hardware: FoundDevices
) -> CheckResult:
    summary += f", but the node has {count(hardware.gpus, 'GPU')}"
    if hardware.rocm:
        return _without_amd_gpus(name, summary, build)
    install = f"pip install --upgrade 'jax[cuda{hardware.cuda}]'"
    if name == "torch":
        install = f"install torch's build for CUDA {hardware.cuda}, as pytorch.org/get-started says"
    if build.cuda is None:
        # This is only a warning, since a CPU build of one framework often loads data for the other.
        made_for = "ROCm" if build.rocm else "the CPU only"
        return warning(name, f"{summary}: this build is for {made_for}", install)
    if hardware.cuda and build.cuda > hardware.cuda:
        summary += f": the driver runs CUDA {hardware.cuda}, and this build needs {build.cuda}"
        return failure(name, summary, f"upgrade NVIDIA's driver, or {install}")
    fix = "check CUDA_VISIBLE_DEVICES, and that LD_LIBRARY_PATH holds no other CUDA; "
    fix += f"`python -c '{frameworks.get(name).device_test}'` shows the reason"
    return failure(name, summary, fix)


def _without_amd_gpus(name: str, summary: str, build: FrameworkBuild) -> CheckResult:
    if not build.rocm:
        return warning(name, f"{summary}: this build is not for ROCm", f"install {name} for ROCm")
    fix = "check HIP_VISIBLE_DEVICES and ROCR_VISIBLE_DEVICES, and that rocminfo lists the GPUs"
    return failure(name, summary, fix)
