"""Saving and restoring a rank's global RNG state: Python's, NumPy's and the frameworks'."""

import random
from typing import Any

import numpy as np

from elaunch import frameworks


def capture() -> dict[str, Any]:
    version, words, gauss = random.getstate()
    state: dict[str, Any] = {
        "python": (version, np.array(words, np.uint32), gauss),
        "numpy": np.random.get_state(legacy=False),
    }
    for framework in frameworks.imported():
        state |= framework.rng_state()
    return state


def restore(state: dict[str, Any]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(state["numpy"])
    for framework in frameworks.imported():
        framework.set_rng_state(state)
