"""The installed JAX, as the doctor tries it. This starts its back ends."""

import importlib.metadata
import os

from elaunch.frameworks.interface import Build

TRIAL = "import jax; print(jax.devices())"


def examine() -> Build:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # a job may be using the GPUs
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    import jax
    import jaxlib.version

    (jax.numpy.ones(2) + 1).block_until_ready()
    kinds = [device.platform for device in jax.local_devices()]
    libraries = [f"jaxlib {jaxlib.version.__version__}"]
    cuda = next((major for major in (13, 12) if _version_of(f"jax-cuda{major}-pjrt")), None)
    rocm = any(
        "rocm" in each.module for each in importlib.metadata.entry_points(group="jax_plugins")
    )
    if cuda:
        libraries.append(f"CUDA {cuda}")
    if rocm:
        libraries.append("ROCm")
    for label, package in (("NCCL", f"nvidia-nccl-cu{cuda}"), ("libtpu", "libtpu")):
        if version := _version_of(package):
            libraries.append(f"{label} {version}")
    gpus, tpus = kinds.count("gpu"), kinds.count("tpu")
    return Build(jax.__version__, tuple(libraries), cuda, gpus, tpus, rocm)


def _version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
