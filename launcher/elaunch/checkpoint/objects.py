"""Objects that hand out their state and take it back: modules, optimizers, generators."""

import random
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from elaunch.checkpoint.nodes import Node


@dataclass(frozen=True)
class Stateful:
    """Any object with a state. Its own `load` judges whether a stored state fits."""

    state: Callable[[], Any]
    load: Callable[[Any], object]
    # What to fill in place. With none, `load` gets new arrays: it may well clear its own first.
    template: Callable[[], Any] | None = None
    strict: bool = False  # the stored state must have just the template's arrays
    misfit: Callable[[Node], str | None] = lambda stored: None
    optimizer: str = ""
    parameters: Sequence[Any] = ()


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
