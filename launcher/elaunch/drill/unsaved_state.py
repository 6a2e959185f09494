"""Which of a training loop's variables hold state that it does not commit: a hint, not proof."""

import dataclasses
import random
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import numpy as np

from elaunch import frameworks

_DEEPEST = 4


def unsaved_variables(loop: FrameType, state: Any) -> list[str]:
    """Each as `name (its class)`, of the variables that the code of `loop` can see."""
    seen = {id(part) for part in _parts(state, _DEEPEST)}
    found = []
    for name, value in [*loop.f_locals.items(), *loop.f_globals.items()]:
        if id(value) not in seen and _has_state(type(value)):
            seen.add(id(value))
            found.append(f"{name} ({type(value).__name__})")
    return found


def _has_state(kind: type) -> bool:
    for framework in frameworks.imported():
        if (known := framework.holds_state(kind)) is not None:
            return known
    generators = random.Random, np.random.Generator, np.random.RandomState
    return issubclass(kind, generators) or hasattr(kind, "load_state_dict")


def _parts(value: Any, depth: int) -> Iterator[Any]:
    yield value
    inner: list[Any] = []
    if isinstance(value, Mapping):
        inner = list(value.values())
    elif isinstance(value, list | tuple):
        inner = list(value)
    elif hasattr(type(value), "get_last_lr"):
        pass  # a scheduler holds its optimizer, but does not save it
    elif dataclasses.is_dataclass(value) or hasattr(type(value), "load_state_dict"):
        inner = list(getattr(value, "__dict__", {}).values())
    for part in inner if depth else ():
        yield from _parts(part, depth - 1)
