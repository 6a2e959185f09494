"""Reads AMD GPUs from the KFD topology, as ROCm does, and from amdgpu's files in sysfs."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from elaunch.protocol.text import count
from elaunch.system.accelerators.interface import Accelerator, Device, Environment, select

_VENDOR, _ACCELERATOR_CLASSES = "0x1002", ("0x0380", "0x12")  # excludes display adapters
# ROCR's list applies first. HIP numbers the remaining GPUs, and uses CUDA's list if it has none.
_ROCR, _HIP, _CUDA = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"


class Amd(Accelerator):
    name, label = "amd", "AMD GPU"
    variables = (_ROCR, _HIP, _CUDA)
    hide = f"{_HIP}=-1"
    ray_resource, kubernetes_resource = "GPU", "amd.com/gpu"
    driver_advice = (
        "run rocminfo; it needs the amdgpu module, and access to /dev/kfd and /dev/dri, which the "
        "group render has"
    )

    def devices(self) -> list[Device]:
        if not self._may_open("kfd"):
            return []
        return [self._device(index, node) for index, node in enumerate(self._nodes())]

    def visible(self, env: Environment) -> list[Device]:
        return select(select(self.devices(), env.get(_ROCR)), env.get(_HIP, env.get(_CUDA)))

    def is_hidden(self, env: Environment) -> bool:
        return super().is_hidden({**env, _CUDA: env[_HIP]} if _HIP in env else env)

    def on_bus(self) -> int:
        kinds = (each.kind for each in self._pci() if each.vendor == _VENDOR)
        return sum(kind.startswith(_ACCELERATOR_CLASSES) for kind in kinds)

    def selection(self, env: Environment) -> tuple[str, str] | None:
        return (_HIP, env[_HIP]) if _HIP in env else super().selection(env)

    def only(self, device: str) -> dict[str, str]:
        return {_HIP: device, _CUDA: device}

    def _nodes(self) -> Iterator[dict[str, int]]:
        folders = (self._root / "sys/class/kfd/kfd/topology/nodes").glob("[0-9]*")
        for folder in sorted(folders, key=lambda folder: int(folder.name)):
            try:
                node = _numbers(folder / "properties")
            except OSError:
                continue  # a container may be denied the nodes of GPUs that are not its own
            # The CPUs are nodes too.
            if node.get("simd_count") and self._may_open(f"dri/{_render_node(node)}"):
                yield node

    def _device(self, index: int, node: dict[str, int]) -> Device:
        name = f"GPU {index}"
        uuid = f"GPU-{node['unique_id']:016x}" if node.get("unique_id") else None
        folder = self._root / "sys/class/drm" / _render_node(node) / "device"
        try:
            used, total = (
                int((folder / f"mem_info_vram_{part}").read_text()) for part in ("used", "total")
            )
        except FileNotFoundError:
            return Device(name, uuid)  # a partition of a GPU has no such files
        except OSError as error:
            return Device(name, uuid, f"does not answer: {error.strerror}", lost=True)
        errors = 0
        for block in folder.glob("ras/*_err_count"):
            with contextlib.suppress(OSError):  # some sites let only root read these files
                errors += _numbers(block).get("ue", 0)
        fault = count(errors, "uncorrected ECC error") if errors else None
        return Device(name, uuid, fault, (used, total))

    def _may_open(self, device: str) -> bool:
        return os.access(self._root / "dev" / device, os.R_OK | os.W_OK)


def _render_node(node: dict[str, int]) -> str:
    return f"renderD{node.get('drm_render_minor')}"


def _numbers(file: Path) -> dict[str, int]:
    pairs = re.findall(r"^(\w+):? (\d+)$", file.read_text(), re.MULTILINE)
    return {name: int(value) for name, value in pairs}
