"""Prints the GPU and the versions as JSON, and fails if torch cannot compute on the device."""

import json
import os
import platform

import jax
import ray
import torch

import elaunch.cli.run

DEVICE = os.environ["GPU_TESTS_DEVICE"]

assert torch.ones(2, device=DEVICE).sum().item() == 2
found = {"GPU": "none", "uuid": "GPU-01234567-89ab-cdef-0123-456789abcdef"}
if DEVICE == "cuda":
    properties = torch.cuda.get_device_properties(0)
    found = {"GPU": properties.name, "uuid": f"GPU-{properties.uuid}"}
    found["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
found |= {"cores": len(os.sched_getaffinity(0)), "Python": platform.python_version()}
found |= {module.__name__: module.__version__ for module in (torch, jax, ray, elaunch)}
print(json.dumps(found))
