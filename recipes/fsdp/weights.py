"""What both frameworks know about the weights: how they start, and how they are averaged."""

import math
import zlib

import numpy as np
from numpy.typing import NDArray

from .sizes import Size

Shape = tuple[int, ...]


def initial_value(name: str, shape: Shape, size: Size, seed: int) -> NDArray[np.float32]:
    """GPT-2's start for one weight, by its name in the torch model.

    Each has a random stream of its own, so a rank needs only one of them whole at a time, and
    the model is the same in either framework and at any world size.
    """
    if name.endswith("bias"):
        return np.zeros(shape, np.float32)
    if name.endswith("norm.weight"):
        return np.ones(shape, np.float32)
    # Each layer adds twice to the residual stream, which should not grow with the depth.
    spread = 0.02 / math.sqrt(2 * size.layers) if name.endswith("_out.weight") else 0.02
    stream = np.random.default_rng([seed, zlib.crc32(name.encode())])
    return stream.standard_normal(shape, np.float32) * np.float32(spread)


def ema_pull(step: int, decay: float) -> float:
    """How far the average moves to the weights: more at first, to forget the random start."""
    return 1 - min(decay, (1 + step) / (10 + step))
