"""Absent hardware: NVML, the kernel's files for AMD's GPUs and TPUs, and CUDA in torch."""

import types
from dataclasses import dataclass
from pathlib import Path

import pynvml

GIB = 1 << 30


@dataclass
class Gpu:
    uuid: str
    model: str = "H100"
    ecc_errors: int = 0
    error: int | None = None  # of NVML, when it is asked for this GPU
    parts: tuple["Gpu", ...] = ()  # under MIG


def gpus(number):
    return [Gpu(f"GPU-{index}{index}aa-bb") for index in range(number)]


def _refuse(code):
    raise pynvml.NVMLError(code)


def install_nvml(cards, xids=(), assign=setattr):
    """`cards()` gives the GPUs as they are now. `xids` has pairs of a GPU and its error."""
    waiting = list(xids)

    def next_event(*_):
        gpu, xid = waiting.pop() if waiting else _refuse(pynvml.NVML_ERROR_TIMEOUT)
        return types.SimpleNamespace(device=gpu, eventData=xid)

    def memory_of(gpu):
        if gpu.parts:
            _refuse(pynvml.NVML_ERROR_NO_PERMISSION)
        return types.SimpleNamespace(used=GIB, total=80 * GIB)

    def handle_of(index):
        gpu = cards()[index]
        return _refuse(gpu.error) if gpu.error else gpu

    functions = {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "SystemGetDriverVersion": lambda: "570.86",
        "SystemGetCudaDriverVersion": lambda: 12080,
        "DeviceGetCount": lambda: len(cards()),
        "DeviceGetHandleByIndex": handle_of,
        "DeviceGetIndex": lambda gpu: cards().index(gpu),
        "DeviceGetUUID": lambda gpu: gpu.uuid,
        "DeviceGetName": lambda gpu: gpu.model,
        "DeviceGetMemoryInfo": memory_of,
        "DeviceGetTotalEccErrors": lambda gpu, *_: gpu.ecc_errors,
        "DeviceGetMaxMigDeviceCount": lambda gpu: len(gpu.parts),
        "DeviceGetMigDeviceHandleByIndex": lambda gpu, index: gpu.parts[index],
        "DeviceGetGpuInstanceId": lambda part: part.uuid[-1],
        "DeviceGetComputeInstanceId": lambda _: 0,
        "EventSetCreate": object,
        "DeviceRegisterEvents": lambda *_: None,
        "EventSetWait": next_event,
    }
    for name, function in functions.items():
        assign(pynvml, f"nvml{name}", function)


def break_nvml(code, assign=setattr):
    assign(pynvml, "nvmlInit", lambda: _refuse(code))


def write(root, files):
    for name, text in files.items():
        (path := Path(root, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")


def add_pci(root, address, vendor, device, kind):
    folder = Path(root, "sys/bus/pci/devices", address)
    write(folder, {"vendor": vendor, "device": device, "class": kind})


def add_tpus(root, chips):
    add_pci(root, "0000:00:1f.0", "0x1ae0", "0x0042", "0x020000")  # Google's network card
    for chip in range(chips):
        add_pci(root, f"0000:00:0{chip}.0", "0x1ae0", "0x0063", "0xff0000")


def add_amd_gpus(root, ecc_errors):
    nodes = "sys/class/kfd/kfd/topology/nodes"
    write(root, {"dev/kfd": "", f"{nodes}/0/properties": "cpu_cores_count 64\nsimd_count 0"})
    for index, errors in enumerate(ecc_errors):
        minor, node = 128 + index, f"{nodes}/{9 + index}/properties"
        device = f"sys/class/drm/renderD{minor}/device"
        files = {
            node: f"simd_count 1216\ndrm_render_minor {minor}\nunique_id {0xAB0 + index}",
            f"dev/dri/renderD{minor}": "",
            f"{device}/mem_info_vram_used": GIB,
            f"{device}/mem_info_vram_total": 192 * GIB,
            f"{device}/ras/umc_err_count": f"ue: {errors}\nce: 7",
        }
        write(root, files)


def install_cuda(torch, devices):
    """A CUDA build that finds so many GPUs. Its NCCL is gloo, and no tensor may go to a GPU."""
    torch.version.cuda = "13.0"
    torch.backends.cuda.is_built = torch.cuda._is_compiled = lambda: True
    torch._C._cuda_getDeviceCount = torch.cuda.device_count = lambda: devices
    torch.cuda.set_device = lambda _: None
    torch.cuda.nccl.version = lambda: (2, 28, 9)  # torch logs it when a collective fails
    c10d = torch.distributed.distributed_c10d

    class LikeGloo(type):
        def __instancecheck__(cls, backend):
            return isinstance(backend, c10d.ProcessGroupGloo)

    class Nccl(metaclass=LikeGloo):
        Options = type("Options", (), {})

        def __new__(cls, store, rank, size, *_, **__):
            return c10d.ProcessGroupGloo(store, rank, size)

    c10d.ProcessGroupNCCL = c10d.ProcessGroupNCCL2 = Nccl
    c10d.is_nccl_available = lambda: True
    c10d._nccl2_device = lambda _: None  # from 2.15, torch itself would bind the group to a GPU


def add_jax_plugin(folder, code):
    """CUDA's plugin as JAX finds it, with this body for its `initialize`."""
    info = "jax_cuda13_pjrt-0.1.dist-info"
    files = {
        "xla_cuda13/__init__.py": f"def initialize():\n    {code}",
        f"{info}/METADATA": "Name: jax-cuda13-pjrt\nVersion: 0.1",
        f"{info}/entry_points.txt": "[jax_plugins]\nxla_cuda13 = xla_cuda13",
    }
    write(folder, files)
