"""Installed as `pynvml`: the real NVML, except that every GPU has uncorrected ECC errors."""

import importlib.machinery
import importlib.util
import os
import sys
import types

others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
spec = importlib.machinery.PathFinder.find_spec("pynvml", others)
real = sys.modules["pynvml"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(real)
real.nvmlDeviceGetTotalEccErrors = lambda *_: 2

if os.environ["GPU_TESTS_DEVICE"] == "cpu":  # a rehearsal needs a GPU to find the errors in
    real.nvmlInit = real.nvmlShutdown = lambda: None
    real.nvmlDeviceGetCount = lambda: 1
    real.nvmlDeviceGetHandleByIndex = lambda _: "handle"
    real.nvmlDeviceGetUUID = lambda _: os.environ["GPU_TESTS_UUID"]
    real.nvmlDeviceGetMemoryInfo = lambda _: types.SimpleNamespace(used=0, total=80 << 30)
