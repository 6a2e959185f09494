"""The known causes match the real error messages of CUDA 13, NCCL, torch, ROCm and libtpu."""

import pytest

from elaunch.config import cause_files
from elaunch.protocol.diagnostics import matching

CAUSES = cause_files.load(None)
CUDA, HIP = "torch.AcceleratorError: CUDA error: ", "torch.AcceleratorError: HIP error: "
LINES = {
    "device-hardware": [
        CUDA + "Invalid access of peer GPU memory over nvlink or a hardware error",
        CUDA + "uncorrectable NVLink error detected during the execution",
        "HW Exception by GPU node-1 (Agent handle: 0x1b0fc990) reason :GPU Hang",
    ],
    "device-unavailable": [
        CUDA + "CUDA-capable device(s) is/are busy or unavailable",
        "RuntimeError: CUDA error: all CUDA-capable devices are busy or unavailable",
        CUDA + "invalid device ordinal",
        HIP + "no ROCm-capable device is detected",
        "RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 802: system not yet "
        "initialized",
        "RuntimeError: Unable to initialize backend 'cuda': FAILED_PRECONDITION",
    ],
    "device-error": [
        CUDA + "the launch timed out and was terminated",
        CUDA + "operation not supported on global/shared address space",
        HIP + "an illegal memory access was encountered",
        "Memory access fault by GPU node-2 (Agent handle: 0x9f73a80) on address 0x7ef9eb704000.",
        "aborting with error : HSA_STATUS_ERROR_MEMORY_APERTURE_VIOLATION: The agent attempted",
    ],
    "device-out-of-memory": [
        HIP + "out of memory",
        "NCCL WARN Cuda failure 2 'out of memory'",
        "XLA:TPU compile permanent error. Ran out of memory in memory space hbm",
    ],
    "tpu-unavailable": ["ABORTED: The TPU is already in use by process with pid 7"],
    "tpu-halted": ["jax.errors.JaxRuntimeError: INTERNAL: Core halted unexpectedly"],
    "nccl-watchdog": ["ProcessGroupNCCL's watchdog got stuck for 480 seconds without making"],
    "nccl-network": ["NCCL WARN NET/IB: Got completion from peer 10.0.0.2<4242> with status=12"],
    "nccl": [
        "NCCL WARN Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 1000",
        "NCCL WARN Multiple Ranks are using the same GPU/Partition.",
    ],
    None: [
        "retrying: the server is busy or unavailable",
        # A warning, and a line of JAX's on every machine without a TPU. Both jobs go on.
        "UserWarning: CUDA initialization: CUDA unknown error - this may be due to",
        "INFO:jax._src.xla_bridge:Unable to initialize backend 'tpu': INTERNAL: Failed to open",
    ],
}


@pytest.mark.parametrize("cause", LINES)
def test_a_line_names_its_cause(cause):
    for line in LINES[cause]:
        assert next((each.name for each in matching(CAUSES, line)), None) == cause, line
