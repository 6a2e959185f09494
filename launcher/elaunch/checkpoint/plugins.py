"""The interfaces through which the engine uses a framework without importing it.

Each framework's package has `objects.py`, which defines `PLUGIN`, and `arrays.py`, which is an
`Adapter`. They are loaded by name, once the script imports the framework or a checkpoint needs it.
"""

import functools
import importlib
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Literal, Protocol

from elaunch.checkpoint.errors import CheckpointError
from elaunch.checkpoint.tree_nodes import Node, ValueNode

FrameworkName = Literal["torch", "jax"]
FRAMEWORKS: tuple[FrameworkName, ...] = ("torch", "jax")


@dataclass(frozen=True)
class Stateful:
    """How to get and set an object's state. The object's `load` checks whether a state fits."""

    state: Callable[[], Any]
    load: Callable[[Any], object]
    # Returns the arrays to fill in place. Without it, `load` gets new arrays, because the object
    # may clear its own arrays before it reads the given ones.
    template: Callable[[], Any] | None = None
    strict: bool = False  # True if the stored state must have exactly the template's arrays.
    find_mismatch: Callable[[Node], str | None] = lambda stored: None
    optimizer: str = ""
    parameters: Sequence[Any] = ()


def has_state_dict(value: object) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


class KVStore(Protocol):
    """A framework's own key-value store, through which ranks pass small messages.

    It carries no tensors and uses no collective, so it cannot disturb the order of the job's
    collectives.
    """

    def put(self, key: str, value: bytes) -> None: ...
    def wait(self, key: str, timeout: float) -> bytes: ...
    def remove(self, key: str) -> None: ...

    def claim(self, key: str, value: bytes) -> bytes:
        """Set the key unless it already has a value. Returns the value that the key then has."""


def key_prefix() -> str:
    # torchrun keeps its store across restarts.
    return f"elaunch/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/"


@dataclass(frozen=True)
class Plugin:
    """A framework's support for checkpoints.

    Each function returns None for a value that does not belong to the framework.
    """

    name: FrameworkName
    array_types: tuple[type, ...]
    # Returns this process's rank, the world size and the store, if the process has joined a group.
    kv_store: Callable[[], tuple[int, int, KVStore] | None]
    stateful: Callable[[Any], Stateful | None]
    # Returns a container's children, and a function that builds the container from new children.
    take_apart: Callable[[Any], tuple[dict[Any, Any], Callable[[dict[Any, Any]], Any]] | None] = (
        lambda value: None
    )
    encode: Callable[[Any], ValueNode | None] = lambda value: None
    # Keyed by node kind.
    decoders: Mapping[str, Callable[[str], Any]] = field(default_factory=dict)
    # Creates a `snapshots.copying.Copier`. The copier calls the given function with the seconds of
    # each wait that it imposes on the script's own code.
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
