"""The frameworks' own key-value stores, through which ranks pass small messages.

These carry no tensors and use no collective, so they cannot disturb the order of the job's own.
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
    """Any object with a state. Its own `load` judges whether a stored state fits."""

    state: Callable[[], Any]
    load: Callable[[Any], object]
    # What to fill in place. With none, `load` gets new arrays: it may well clear its own first.
    template: Callable[[], Any] | None = None
    strict: bool = False  # the stored state must have just the template's arrays
    find_mismatch: Callable[[Node], str | None] = lambda stored: None
    optimizer: str = ""
    parameters: Sequence[Any] = ()


def has_state_dict(value: object) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


class KVStore(Protocol):
    def put(self, key: str, value: bytes) -> None: ...
    def wait(self, key: str, timeout: float) -> bytes: ...
    def remove(self, key: str) -> None: ...

    def claim(self, key: str, value: bytes) -> bytes:
        """Put the value unless the key has one. Returns the one that stands."""


def key_prefix() -> str:
    # torchrun keeps its store across restarts.
    return f"elaunch/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/"


@dataclass(frozen=True)
class Plugin:
    """Each function returns None for a value that is not the framework's."""

    name: FrameworkName
    array_types: tuple[type, ...]
    # This process's rank, the world size and the board, if it has joined the framework's group.
    kv_store: Callable[[], tuple[int, int, KVStore] | None]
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
