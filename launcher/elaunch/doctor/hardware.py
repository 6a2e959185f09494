"""Checks the node's accelerators through their drivers, without a framework."""

import os
from collections.abc import Iterator
from pathlib import Path

from elaunch.doctor.results import Check, CheckMessage, FoundDevices, failure, ok, warning
from elaunch.protocol.errors import DriverError
from elaunch.protocol.text import count
from elaunch.system.accelerators.amd import Amd
from elaunch.system.accelerators.interface import Accelerator, Device
from elaunch.system.accelerators.nvidia import Nvidia
from elaunch.system.accelerators.tpu import Tpu


def check(root: Path = Path("/")) -> Check:
    return Check("gpus", lambda: _hardware(root), Nvidia.driver_advice, limit=60)


def _hardware(root: Path) -> Iterator[CheckMessage]:
    tpus, kinds = len(Tpu(root).devices()), (Nvidia(root), Amd(root))
    yield FoundDevices(tpus=tpus)
    if tpus:
        yield ok("tpus", count(tpus, Tpu.label))
    for kind in kinds:
        try:
            if devices := kind.devices():
                yield from _gpus(kind, devices, tpus)
                return
        except DriverError as error:
            yield failure("gpus", str(error), kind.driver_advice)
            return
        if on_bus := kind.on_bus():
            yield warning(
                "gpus",
                f"{count(on_bus, kind.label)} on the PCI bus, but no driver shows any",
                "install the driver; in a container, ask for the GPUs (docker's --gpus or "
                f"--device, or `elaunch k8s --gpus`). Then {kind.driver_advice}",
            )
            return
    yield ok("gpus", "no NVIDIA GPU or AMD GPU")


def _gpus(kind: Accelerator, devices: list[Device], tpus: int) -> Iterator[CheckMessage]:
    driver, visible = kind.driver(), kind.visible(os.environ)
    chosen = [name for name in kind.variables if name in os.environ]
    parts = [count(len(devices), kind.label), driver and driver.description]
    summary = ", ".join([*filter(None, parts), *(f"{name}={os.environ[name]}" for name in chosen)])
    # Count a GPU once even if it is listed twice, as it is for ranks that share it.
    yield FoundDevices(
        len(set(visible)), tpus, driver.cuda if driver else None, kind.name == Amd.name
    )
    if faults := kind.faults(os.environ):
        fix = f"reboot the node, or leave such a GPU out of {kind.variables[0]}"
        yield failure("gpus", "; ".join([summary, *faults]), fix)
    elif not visible:
        yield warning("gpus", f"{summary}, which hides them", f"unset {' and '.join(chosen)}")
    else:
        yield ok("gpus", "; ".join([summary, *(device.describe() for device in devices)]))
