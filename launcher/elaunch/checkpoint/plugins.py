"""How the engine meets the frameworks' arrays and objects without importing a framework.

A framework's package has `objects.py`, with its `PLUGIN`, and `arrays.py`, which is an `Adapter`.
They are loaded by name, once the script has imported the framework or a checkpoint needs it.
"""

import functools
import importlib
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Literal

from elaunch.checkpoint.board import Board
from elaunch.checkpoint.errors import CheckpointError
from elaunch.checkpoint.nodes import ValueNode
from elaunch.checkpoint.stateful import Stateful

FrameworkName = Literal["torch", "jax"]
FRAMEWORKS: tuple[FrameworkName, ...] = ("torch", "jax")


@dataclass(frozen=True)
class Plugin:
    """Each function returns None for a value that is not the framework's."""

    name: FrameworkName
    array_types: tuple[type, ...]
    # This process's rank, the world size and the board, if it has joined the framework's group.
    board: Callable[[], tuple[int, int, Board] | None]
    stateful: Callable[[Any], Stateful | None]
    # A container's children, and a function that builds the container from new ones.
    take_apart: Callable[[Any], tuple[dict[Any, Any], Callable[[dict[Any, Any]], Any]] | None] = (
        lambda value: None
    )
    encode: Callable[[Any], ValueNode | None] = lambda value: None
    decoders: Mapping[str, Callable[[str], Any]] = field(default_factory=dict)  # by a node's kind
    # Makes a `snapshot.copying.Copier`. That reports to the function each wait that it imposes on
    # the script's own code, in seconds.
    copier: Callable[[Callable[[float], None]], Any] | None = None


def imported() -> list[Plugin]:
    return [get(name) for name in FRAMEWORKS if sys.modules.get(name)]


@functools.cache
def get(name: str) -> Plugin:
    plugin: Plugin = module_of(name, "objects").PLUGIN
    return plugin


def module_of(framework: str, module: str) -> ModuleType:
    try:
        return importlib.import_module(f"elaunch.frameworks.{framework}.{module}")
    except ModuleNotFoundError as error:
        raise CheckpointError(
            f"the checkpoint holds {framework} arrays, and {error.name} is not installed; "
            f"install it, or pass `like` with arrays of another kind"
        ) from None
