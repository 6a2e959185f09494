"""A library that asks for a GPU as it is imported. A case installs it under another name."""

import ctypes
import json
import os

import torch

# Asked in C: elaunch leaves an import that is seen to read RANK to the ranks for that reason.
getenv = ctypes.CDLL(None).getenv
getenv.restype = ctypes.c_char_p
in_rank, visible = getenv(b"RANK") is not None, getenv(b"CUDA_VISIBLE_DEVICES")
if not in_rank and os.environ["CUDA_IN_TEMPLATE"] == "failed":
    os.putenv("CUDA_VISIBLE_DEVICES", "-1")
available = torch.cuda.is_available()
os.putenv("CUDA_VISIBLE_DEVICES", visible)
with open("imports.jsonl", "a") as file:
    print(json.dumps({"in_rank": in_rank, "available": available}), file=file)
