"""Wrappers that say which ranks own a part of the state."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeAlias, TypeVar

from msgspec import Struct

MAX_DEPTH = 100

T = TypeVar("T")
GroupKind: TypeAlias = Literal["list", "tuple", "set", "frozenset", "deque"]
KeyedKind: TypeAlias = Literal["dict", "ordered", "counter", "namedtuple", "record"]


class _Tagged(Struct, frozen=True, omit_defaults=True, tag_field="type"):
    pass


class ArrayNode(_Tagged, frozen=True, tag="array"):
    name: str  # a key of the manifest's `arrays`; tied tensors share one


class ValueNode(_Tagged, frozen=True, tag="value"):
    """A scalar that JSON lacks, spelled as text."""

    kind: str
    text: str


class ItemsNode(_Tagged, frozen=True, tag="items"):
    kind: GroupKind
    items: list[Node]
    limit: int | None = None  # a deque's maxlen


class KeyedNode(_Tagged, frozen=True, tag="keyed"):
    kind: KeyedKind
    items: list[tuple[Node, Node]]
    name: str = ""  # the class, for people to read; it is never imported


class Parameter(Struct, omit_defaults=True):
    """What an optimizer's state belongs to. torch itself goes by position alone."""

    shape: tuple[int, ...]
    array: str | None = None  # its name, if the tree holds it too


class ObjectNode(_Tagged, frozen=True, tag="object"):
    state: Node
    optimizer: str = ""  # the class, which is compared and never imported
    parameters: tuple[Parameter, ...] = ()


class PerRankNode(_Tagged, frozen=True, tag="per_rank"):
    ranks: list[Node]
    buffer: bool = False  # a module's buffer: rank 0's copy serves at another world size


Node: TypeAlias = (
    bool
    | int
    | float
    | str
    | ArrayNode
    | ValueNode
    | ItemsNode
    | KeyedNode
    | ObjectNode
    | PerRankNode
    | None
)
BRANCHES = (ItemsNode, KeyedNode, ObjectNode, PerRankNode)


def label(key: Node) -> str:
    """A stored key as it appears in a path."""
    match key:
        case ValueNode():
            return key.text
        case ItemsNode():
            return ",".join(map(label, key.items))
    return str(key)


def join(path: str, key: object) -> str:
    return f"{path}/{key}" if path else str(key)


def per_rank_nodes(node: Node) -> Iterator[PerRankNode]:
    """In the order of the tree."""
    match node:
        case PerRankNode():
            yield node
        case ObjectNode():
            yield from per_rank_nodes(node.state)
        case KeyedNode() | ItemsNode():
            inner = node.items if isinstance(node, ItemsNode) else (each for _, each in node.items)
            for child in inner:
                if isinstance(child, BRANCHES):
                    yield from per_rank_nodes(child)


def children(node: Node) -> Iterator[tuple[str, Node]]:
    """The labelled children of a node. An object is transparent: it has its state's children."""
    match node:
        case KeyedNode():
            yield from ((label(key), child) for key, child in node.items)
        case ItemsNode(items=items) | PerRankNode(ranks=items):
            yield from ((str(position), child) for position, child in enumerate(items))
        case ObjectNode():
            yield from children(node.state)


@dataclass(eq=False)
class PerRank(Generic[T]):
    """Marks state that differs by rank, such as a streaming loader.

    Restoring sets `value`. Another world size is refused, unless `reset` is true:
    then `value` is left as it is.
    """

    value: T
    reset: bool = field(default=False, kw_only=True)


@dataclass(frozen=True, eq=False)
class ModuleBuffer:
    """A module's buffer: stored from rank 0, as DDP broadcasts it, or else by rank."""

    value: Any
    by_rank: bool


@dataclass(frozen=True, eq=False)
class LaidOutLike:
    """In a template: arrays missing from `value` are laid out like `array` if they match it."""

    value: Any
    array: Any
