"""The accelerators that this node has, whatever the frameworks make of them."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import pynvml

from elaunch.agent.gpus import Gpus
from elaunch.doctor.results import Check, Devices, Message, failure, ok, warning
from elaunch.text import count

_NVIDIA, _GOOGLE = "0x10de", "0x1ae0"
_DISPLAY_CLASS = "0x03"
# Google's disks and network cards have the same vendor.
_TPUS = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}
_MEND_DRIVER = "run nvidia-smi; if it fails or hangs too, reboot, or install the driver again"


def check(pci: Path = Path("/sys/bus/pci/devices")) -> Check:
    return Check("gpus", lambda: _hardware(pci), _MEND_DRIVER, limit=60)


def _hardware(pci: Path) -> Iterator[Message]:
    cards = list(_cards(pci))
    tpus = sum(vendor == _GOOGLE and device in _TPUS for vendor, device, _ in cards)
    on_bus = sum(vendor == _NVIDIA and kind.startswith(_DISPLAY_CLASS) for vendor, _, kind in cards)
    yield Devices(tpus=tpus)
    if tpus:
        yield ok("tpus", count(tpus, "TPU chip"))
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        absent = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        if error.value not in absent:
            yield failure("gpus", f"NVIDIA's driver does not work: {error}", _MEND_DRIVER)
        elif on_bus:
            yield warning(
                "gpus",
                f"{count(on_bus, 'NVIDIA GPU')} on the PCI bus, but no driver: {error}",
                "install NVIDIA's driver; in a container, ask for the GPUs (docker's --gpus=all, "
                "or `elaunch k8s --gpus`)",
            )
        else:
            yield ok("gpus", "no NVIDIA GPU")
        return
    yield from _gpus(tpus)


def _gpus(tpus: int) -> Iterator[Message]:
    gpus, visible = Gpus(), os.environ.get("CUDA_VISIBLE_DEVICES")
    states, cuda = gpus.states(), pynvml.nvmlSystemGetCudaDriverVersion()
    driver = pynvml.nvmlSystemGetDriverVersion()
    summary = f"{count(len(states), 'GPU')}, driver {driver}"
    summary += f" for CUDA {cuda // 1000}.{cuda % 1000 // 10}"
    if visible is not None:
        summary += f", CUDA_VISIBLE_DEVICES={visible}"
    hidden = visible is not None and visible.strip() in ("", "-1")
    yield Devices(0 if hidden else len(states), tpus, cuda // 1000)
    if faults := gpus.faults(visible):
        fix = "reboot the node, or leave such a GPU out of CUDA_VISIBLE_DEVICES"
        yield failure("gpus", "; ".join([summary, *faults]), fix)
    elif hidden and states:
        yield warning("gpus", f"{summary}, which hides them", "unset CUDA_VISIBLE_DEVICES")
    else:
        yield ok("gpus", "; ".join([summary, *states]))


def _cards(pci: Path) -> Iterator[list[str]]:
    for card in pci.glob("*"):
        with contextlib.suppress(OSError):
            yield [(card / name).read_text().strip() for name in ("vendor", "device", "class")]
