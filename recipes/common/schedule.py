"""The learning rate at each step."""

import math
from typing import Any


def learning_rate(step: Any, peak: float, warmup_steps: int) -> Any:
    """A linear warm-up, then an inverse square root. It has no end, so a run can be extended.

    `step` counts from 0. An int gives a float; an array, traced by jit or not, gives an array.
    """
    progress = (step + 1) / warmup_steps
    if isinstance(progress, float):
        return peak * min(progress, 1 / math.sqrt(progress))
    arrays = progress.__array_namespace__()
    return peak * arrays.minimum(progress, 1 / arrays.sqrt(progress))
