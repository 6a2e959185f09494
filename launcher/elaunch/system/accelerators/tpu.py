"""Reads Google TPUs from the PCI bus and libtpu's variables, without the metadata server."""

import math
import re

from elaunch.system.accelerators.interface import Accelerator, Device, Environment, select

_VENDOR = "0x1ae0"
# Google's disks and network cards have the same vendor.
_CHIPS = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076", "0x007c", "0x0083"}
_VISIBLE, _PLATFORMS = "TPU_VISIBLE_CHIPS", "JAX_PLATFORMS"

WORKER_ID, WORKER_HOSTNAMES = "TPU_WORKER_ID", "TPU_WORKER_HOSTNAMES"
# The node labels that GKE and Ray set.
GKE_TYPE, GKE_TOPOLOGY = "cloud.google.com/gke-tpu-accelerator", "cloud.google.com/gke-tpu-topology"
RAY_SLICE, RAY_TOPOLOGY = "ray.io/tpu-slice-name", "ray.io/tpu-topology"


class Tpu(Accelerator):
    name, label = "tpu", "TPU chip"
    variables = (_VISIBLE, _PLATFORMS)
    hide = f"{_PLATFORMS}=cpu"
    ray_resource, kubernetes_resource = "TPU", "google.com/tpu"

    def devices(self) -> list[Device]:
        """Only the process that holds a chip can ask for its memory or its health."""
        return [Device(f"TPU chip {index}") for index in range(self.on_bus())]

    def visible(self, env: Environment) -> list[Device]:
        return [] if self.is_hidden(env) else select(self.devices(), env.get(_VISIBLE) or None)

    def is_hidden(self, env: Environment) -> bool:
        return "tpu" not in (env.get(_PLATFORMS) or "tpu").split(",")

    def on_bus(self) -> int:
        chips = (each for each in self._pci() if each.vendor == _VENDOR and each.device in _CHIPS)
        # A chip may have several functions.
        return sum(chip.address.endswith(".0") for chip in chips)

    def processes(self, devices: int) -> int:
        return 1  # libtpu takes all of a host's chips

    def slice_hosts(self, env: Environment) -> int | None:
        """In a job on several slices, this counts the hosts of all slices."""
        hosts = size_of(env.get("TPU_PROCESS_BOUNDS") or env.get("TPU_HOST_BOUNDS", ""))
        if not hosts and (names := env.get("TPU_PROCESS_ADDRESSES") or env.get(WORKER_HOSTNAMES)):
            hosts = len(names.split(","))
        return hosts and hosts * (_number(env, "MEGASCALE_NUM_SLICES") or 1)

    def host_index(self, env: Environment) -> int | None:
        return _number(env, WORKER_ID)


def size_of(shape: str) -> int | None:
    """16 for the topology `4x4`, and for the bounds `2,2,4`."""
    if not re.fullmatch(r"[1-9]\d{0,3}([x,][1-9]\d{0,3}){1,3}", shape, re.ASCII):
        return None
    return math.prod(map(int, re.split("[x,]", shape)))


def _number(env: Environment, name: str) -> int | None:
    return int(env[name]) if env.get(name, "").isdecimal() else None
