"""The inner nodes of a live tree: containers, and objects such as modules and optimizers.

Containers are taken apart and rebuilt one level at a time. A stateful object is reached through the
functions that get and set its state.
"""

import argparse
import collections
import copy
import dataclasses
import random
import types
from collections.abc import Callable, Mapping, MutableSequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from elaunch.checkpoint import plugins
from elaunch.checkpoint.errors import DamagedCheckpoint
from elaunch.checkpoint.plugins import Stateful, has_state_dict
from elaunch.checkpoint.tree_nodes import GroupKind, ItemsNode, KeyedKind, KeyedNode

_GROUPS: dict[GroupKind, type] = {
    "list": list,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "deque": collections.deque,
}
_MAPPINGS: dict[KeyedKind, type] = {
    "counter": collections.Counter,
    "ordered": collections.OrderedDict,
    "dict": dict,
}


@dataclass(frozen=True)
class Container:
    """One level of a container: its stored node, which has no items yet, and its children."""

    node: ItemsNode | KeyedNode
    children: Mapping[Any, Any]
    rebuild: Callable[[dict[Any, Any]], Any] | None = None  # None: build the stored kind.
    fixed: bool = False  # True if the class decides which children there are.


def take_apart(value: Any) -> Container | None:
    """Return None if the value is not a container."""
    kind = type(value)
    if kind is dict:
        return Container(KeyedNode("dict", []), value)
    if kind is list or kind is tuple:
        return Container(ItemsNode("list" if kind is list else "tuple", []), dict(enumerate(value)))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        node = KeyedNode("namedtuple", [], kind.__name__)
        fields = dict(zip(value._fields, value, strict=True))
        return Container(node, fields, lambda new: kind(*map(new.get, fields)), fixed=True)
    builtin = kind.__module__ in ("builtins", "collections")
    if not builtin and (pytree := _take_apart_pytree(value)):
        return pytree
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        return _record(value, names)
    if isinstance(value, types.SimpleNamespace | argparse.Namespace):
        return _record(value, list(vars(value)))
    if isinstance(value, Mapping):
        stored: KeyedKind = next((k for k, c in _MAPPINGS.items() if isinstance(value, c)), "dict")
        return Container(KeyedNode(stored, []), value, lambda new: _refill(value, new))
    for group, cls in _GROUPS.items():
        if isinstance(value, cls):
            items: Any = value
            # A set's order differs between processes, but all ranks must flatten it in the same
            # way.
            ordered = sorted(items, key=repr) if isinstance(value, set | frozenset) else items
            limit = getattr(value, "maxlen", None)
            return Container(ItemsNode(group, [], limit), dict(enumerate(ordered)))
    if isinstance(value, MutableSequence):  # such as a list in a Hydra config
        children = dict(enumerate(value))
        return Container(
            ItemsNode("list", []), children, lambda new: _recast(value, [*new.values()])
        )
    return None


def put_together(node: ItemsNode | KeyedNode, children: dict[Any, Any]) -> Any:
    """Build the plain container for a node. A record becomes a dict, as its class is unknown."""
    try:
        if isinstance(node, ItemsNode):
            if node.kind == "deque":
                return collections.deque(children.values(), node.limit)
            return _GROUPS[node.kind](children.values())
        if node.kind == "namedtuple":
            return _named_tuple(node.name, tuple(children))(*children.values())
        return _MAPPINGS.get(node.kind, dict)(children)
    except (TypeError, ValueError, OverflowError) as error:
        raise DamagedCheckpoint(f"the manifest holds a malformed {node.kind}: {error}") from None


def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    # `namedtuple` accepts only identifiers, so no text from the file is ever executed.
    return collections.namedtuple(name if name.isidentifier() else "Stored", fields, rename=True)


def _record(value: Any, names: list[str]) -> Container:
    def rebuild(children: dict[Any, Any]) -> Any:
        rebuilt = copy.copy(value)
        for name, child in children.items():
            object.__setattr__(rebuilt, name, child)
        return rebuilt

    node = KeyedNode("record", [], type(value).__name__)
    return Container(node, {name: getattr(value, name) for name in names}, rebuild, fixed=True)


def _recast(like: Any, plain: Any) -> Any:
    try:
        return type(like)(plain)
    except (TypeError, ValueError):
        return plain


def _refill(mapping: Mapping[Any, Any], children: dict[Any, Any]) -> Any:
    if not isinstance(mapping, dict):
        return _recast(mapping, children)
    rebuilt = copy.copy(mapping)
    rebuilt.clear()
    for key, child in children.items():
        rebuilt[key] = child
    return rebuilt


def _take_apart_pytree(value: Any) -> Container | None:
    for plugin in plugins.imported():
        if parts := plugin.take_apart(value):
            return Container(KeyedNode("record", [], type(value).__name__), *parts, fixed=True)
    return None


def stateful(value: Any) -> Stateful | None:
    """Return the way to get and set the value's state, or None if it is not a stateful object."""
    if isinstance(value, type):
        return None
    for plugin in plugins.imported():
        if known := plugin.stateful(value):
            return known
    if has_state_dict(value):
        return Stateful(value.state_dict, value.load_state_dict)
    match value:
        case random.Random():
            return Stateful(value.getstate, value.setstate)
        case np.random.Generator():
            source = value.bit_generator
            return Stateful(lambda: source.state, lambda state: setattr(source, "state", state))
        case np.random.RandomState():
            return Stateful(lambda: value.get_state(legacy=False), value.set_state)
    return None
