"""Reads NVIDIA GPUs through NVML."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import pynvml

from elaunch.protocol.errors import DriverError
from elaunch.protocol.text import count
from elaunch.system.accelerators.interface import (
    Accelerator,
    Device,
    DeviceDriver,
    Environment,
    faults_of,
    select,
)

_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"
_VISIBLE, _ORDER = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"
_ABSENT = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
# A healthy GPU may refuse to report its memory under MIG, or if it shares memory with the host.
_HARMLESS = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_NO_PERMISSION)
_MOST_EVENTS = 20
_START_TIMEOUT = 60
_START_CUDA = """
import ctypes
cuda, name = ctypes.CDLL("libcuda.so.1"), ctypes.c_char_p()
if code := cuda.cuInit(0):
    cuda.cuGetErrorName(code, ctypes.byref(name))
    print(name.value.decode() if name.value else code)
"""


class _Gpu(NamedTuple):
    device: Device
    model: str | None = None
    handle: Any = None


class Nvidia(Accelerator):
    name, label = "nvidia", "NVIDIA GPU"
    variables = (_VISIBLE,)
    hide = f"{_VISIBLE}="
    ray_resource, kubernetes_resource = "GPU", "nvidia.com/gpu"
    driver_advice = "run nvidia-smi; if it fails or hangs too, reboot, or install the driver again"

    _events: Any = None

    def devices(self) -> list[Device]:
        with _gpus() as gpus:
            return [gpu.device for gpu in gpus]

    def visible(self, env: Environment) -> list[Device]:
        with _gpus() as gpus:
            return _visible(gpus, env)

    def faults(self, env: Environment, lost_only: bool = False) -> list[str]:
        with _gpus() as gpus:
            visible = _visible(gpus, env)
            # NVML numbers GPUs in bus order. CUDA puts the fastest first, an order that NVML lacks.
            mixed = len({gpu.model for gpu in gpus} - {None}) > 1
            numbered = env.get(_VISIBLE, "").strip()[:1].isdecimal()
            if visible and numbered and mixed and env.get(_ORDER) != "PCI_BUS_ID":
                visible = [gpu.device for gpu in gpus]
            return faults_of(visible, lost_only)

    def start_problem(self, env: Environment) -> str | None:
        """CUDA can fail to start although NVML works, as when nvidia-uvm has failed."""
        variables = {name: value for name, value in os.environ.items() if name != _VISIBLE}
        if _VISIBLE in env:  # CUDA refuses a list with a repeated entry
            variables[_VISIBLE] = ",".join(dict.fromkeys(env[_VISIBLE].split(",")))
        command = [sys.executable, "-I", "-S", "-c", _START_CUDA]
        try:
            done = subprocess.run(
                command, env=variables, capture_output=True, text=True, timeout=_START_TIMEOUT
            )
        except subprocess.TimeoutExpired:
            return f"CUDA does not start within {_START_TIMEOUT} s"
        return f"CUDA does not start: {done.stdout.strip()}" if done.stdout else None

    def new_errors(self) -> list[str]:
        errors: list[str] = []
        with contextlib.suppress(pynvml.NVMLError, DriverError):  # the last wait times out
            if self._events is None:
                self._events = _subscribe_to_xids()
            while len(errors) < _MOST_EVENTS:
                event = pynvml.nvmlEventSetWait(self._events, 0)
                index = _query(pynvml.nvmlDeviceGetIndex, event.device)
                name = "a GPU" if index is None else f"GPU {index}"
                errors.append(f"{name} reported Xid {event.eventData}")
        return errors

    def driver(self) -> DeviceDriver | None:
        with _gpus() as gpus:
            if not gpus:
                return None
            major, rest = divmod(pynvml.nvmlSystemGetCudaDriverVersion(), 1000)
            version = pynvml.nvmlSystemGetDriverVersion()
        return DeviceDriver(f"driver {version} for CUDA {major}.{rest // 10}", major)

    def on_bus(self) -> int:
        return sum(f.vendor == _VENDOR and f.kind.startswith(_DISPLAY_CLASS) for f in self._pci())


@contextlib.contextmanager
def _gpus() -> Iterator[list[_Gpu]]:
    """NVML is reference-counted. It is shut down again, so that a launcher holds no GPU open."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value not in _ABSENT:
            raise DriverError(f"NVIDIA's driver does not work: {error}") from None
    else:
        try:
            yield list(filter(None, map(_gpu, range(pynvml.nvmlDeviceGetCount()))))
        except pynvml.NVMLError as error:
            raise DriverError(f"NVIDIA's driver does not work: {error}") from None
        finally:
            _query(pynvml.nvmlShutdown)
        return
    yield []


def _gpu(index: int) -> _Gpu | None:
    name = f"GPU {index}"
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_NO_PERMISSION:
            return None  # it belongs to another job, and CUDA does not number it
        return _Gpu(Device(name, fault=f"cannot be reached: {error}", lost=True))
    fault = memory = None
    try:
        info = pynvml.nvmlDeviceGetMemoryInfo(handle)
        memory = info.used, info.total
    except pynvml.NVMLError as error:
        fault = None if error.value in _HARMLESS else str(error)
    lost = fault is not None
    uncorrected = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
    if not fault and (errors := _query(pynvml.nvmlDeviceGetTotalEccErrors, handle, *uncorrected)):
        fault = count(errors, "uncorrected ECC error")
    device = Device(name, _query(pynvml.nvmlDeviceGetUUID, handle), fault, memory, lost)
    return _Gpu(device, _query(pynvml.nvmlDeviceGetName, handle), handle)


def _visible(gpus: list[_Gpu], env: Environment) -> list[Device]:
    listed = env.get(_VISIBLE)
    parts = [part for gpu in gpus for part in _mig_devices(gpu)] if "MIG-" in (listed or "") else []
    return select([gpu.device for gpu in gpus], listed, parts)


def _mig_devices(gpu: _Gpu) -> Iterator[Device]:
    """Each MIG device, under both forms of its UUID. They share their GPU's faults."""
    if gpu.handle is None:
        return
    for index in range(_query(pynvml.nvmlDeviceGetMaxMigDeviceCount, gpu.handle) or 0):
        handle = _query(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, gpu.handle, index)
        if handle is not None:
            instance = _query(pynvml.nvmlDeviceGetGpuInstanceId, handle)
            compute = _query(pynvml.nvmlDeviceGetComputeInstanceId, handle)
            older = f"MIG-{gpu.device.uuid}/{instance}/{compute}"
            for uuid in {_query(pynvml.nvmlDeviceGetUUID, handle), older}:
                yield replace(gpu.device, uuid=uuid)


def _subscribe_to_xids() -> Any:
    pynvml.nvmlInit()  # never shut down, so that events keep arriving
    events = pynvml.nvmlEventSetCreate()
    with _gpus() as gpus:
        for handle in (gpu.handle for gpu in gpus if gpu.handle is not None):
            kind = pynvml.nvmlEventTypeXidCriticalError
            _query(pynvml.nvmlDeviceRegisterEvents, handle, kind, events)
    return events


def _query(query: Callable[..., Any], *args: Any) -> Any:
    """The query's result, or None if this GPU lacks the feature or is lost."""
    try:
        return query(*args)
    except pynvml.NVMLError:
        return None
