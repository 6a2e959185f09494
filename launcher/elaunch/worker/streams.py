"""A rank's global random streams: Python's, NumPy's, and torch's on the host and on its GPU."""

import random
import sys
from typing import Any

import numpy as np


def capture() -> dict[str, Any]:
    version, words, gauss = random.getstate()
    streams: dict[str, Any] = {
        "python": (version, np.array(words, np.uint32), gauss),
        "numpy": np.random.get_state(legacy=False),
    }
    # As NumPy arrays, so that reading them back needs no torch.
    if torch := sys.modules.get("torch"):
        streams["torch"] = torch.get_rng_state().numpy()
        if torch.cuda.is_initialized():
            streams["cuda"] = torch.cuda.get_rng_state().numpy()
    return streams


def put_back(streams: dict[str, Any]) -> None:
    version, words, gauss = streams["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(streams["numpy"])
    if (torch := sys.modules.get("torch")) and "torch" in streams:
        torch.set_rng_state(torch.from_numpy(streams["torch"]))
        if "cuda" in streams and torch.cuda.is_available():
            torch.cuda.set_rng_state(torch.from_numpy(streams["cuda"]))
