"""Builds a C++ extension. In the first attempt the compiler waits for good, for a header."""

import ctypes
import os
from pathlib import Path

import torch
from device import DEVICE
from script import ATTEMPT, note
from torch.utils import cpp_extension

source, header = Path("answer.cpp").resolve(), Path("gate.h").resolve()
source.write_text('extern "C" int answer() { return 42; }\n')
header.unlink(missing_ok=True)
header.touch() if ATTEMPT else os.mkfifo(header)
note("building")
flags = ["-include", str(header)]
cpp_extension.load("answer", [str(source)], extra_cflags=flags, is_python_module=False)
(library,) = Path(os.environ["TORCH_EXTENSIONS_DIR"]).glob("**/answer*.so")
# That import starts CUDA, so this also shows that the rank was not forked after it.
note("end", answer=torch.tensor(ctypes.CDLL(library).answer(), device=DEVICE).item())
