"""What the workloads of both frameworks need to know about the device."""

import importlib
import os

from launches import share_gpu
from script import RANK

ON_GPU = os.environ["GPU_TESTS_DEVICE"] == "cuda"


def share_the_gpu():
    share_gpu(RANK)


def hide_the_gpu():
    """From the driver alone, so that `cuInit` fails while `os.environ` shows nothing wrong."""
    os.putenv("CUDA_VISIBLE_DEVICES", "-1")


def copy_as_from_a_device(framework):
    """In a rehearsal, elaunch takes its path for arrays on a device all the same."""
    if not ON_GPU:
        arrays = importlib.import_module(f"elaunch.frameworks.{framework}.arrays")
        assert arrays.on_host
        arrays.on_host = lambda _: False
