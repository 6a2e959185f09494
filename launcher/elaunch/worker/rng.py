"""A rank's global random streams: Python's, NumPy's, and its frameworks'."""

import random
from typing import Any

import numpy as np

from elaunch import frameworks


def capture() -> dict[str, Any]:
    version, words, gauss = random.getstate()
    streams: dict[str, Any] = {
        "python": (version, np.array(words, np.uint32), gauss),
        "numpy": np.random.get_state(legacy=False),
    }
    for framework in frameworks.imported():
        streams |= framework.rng_state()
    return streams


def restore(streams: dict[str, Any]) -> None:
    version, words, gauss = streams["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(streams["numpy"])
    for framework in frameworks.imported():
        framework.set_rng_state(streams)
