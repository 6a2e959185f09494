"""The handle by which an object's state is taken out and put back. `objects` makes them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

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


def has_state_dict(value: object) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")
