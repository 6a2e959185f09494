"""Objects that hand out their state and take it back: modules, optimizers, generators."""

import random
import sys
from typing import Any

import numpy as np

from elaunch.checkpoint.stateful import Stateful


def stateful(value: Any) -> Stateful | None:
    if isinstance(value, type):
        return None
    if sys.modules.get("torch"):
        from elaunch.checkpoint import torch_objects

        if known := torch_objects.stateful(value):
            return known
    if hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict"):
        return Stateful(value.state_dict, value.load_state_dict)
    nnx = sys.modules.get("flax.nnx")
    # A pytree too, but only its own functions know which of its variables are shared.
    if nnx and isinstance(value, getattr(nnx, "Pytree", ())):
        return Stateful(lambda: nnx.state(value), lambda new: nnx.update(value, new), strict=True)
    match value:
        case random.Random():
            return Stateful(value.getstate, value.setstate)
        case np.random.Generator():
            source = value.bit_generator
            return Stateful(lambda: source.state, lambda state: setattr(source, "state", state))
        case np.random.RandomState():
            return Stateful(lambda: value.get_state(legacy=False), value.set_state)
    return None
