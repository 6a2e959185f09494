"""The weights' initial values and their moving average, for both frameworks."""

import math
import zlib

import numpy as np
from numpy.typing import NDArray

from .sizes import Size

Shape = tuple[int, ...]


def initial_value(name: str, shape: Shape, size: Size, seed: int) -> NDArray[np.float32]:
    """GPT-2's initial value for one weight, by its name in the torch model.

    Each weight has its own random stream, so a rank can make the weights one at a time, and
    the model is the same in either framework and at any world size.
    """
    if name.endswith("bias"):
        return np.zeros(shape, np.float32)
    if name.endswith("norm.weight"):
        return np.ones(shape, np.float32)
    # Each layer adds twice to the residual stream, which should not grow with the depth.
    std = 0.02 / math.sqrt(2 * size.layers) if name.endswith("_out.weight") else 0.02
    stream = np.random.default_rng([seed, zlib.crc32(name.encode())])
    return stream.standard_normal(shape, np.float32) * np.float32(std)


def ema_pull(step: int, decay: float) -> float:
    """The EMA's update rate. It is higher at first, so that the initial weights fade quickly."""
    return 1 - min(decay, (1 + step) / (10 + step))
