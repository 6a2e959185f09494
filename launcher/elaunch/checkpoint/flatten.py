"""Flattens a live tree into stored nodes and the arrays that they name, without copying data."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from elaunch.checkpoint import chunk_threads, containers, manifest, tree_nodes, values
from elaunch.checkpoint.arrays import Adapter, Block, adapter_of, identity_of
from elaunch.checkpoint.manifest import ArrayInfo
from elaunch.checkpoint.tree_nodes import ModuleBuffer, Node, PerRank
from elaunch.protocol.text import encodable

_EXTRAS = "__extras__"


def holds_state(like: Any) -> bool:
    """Whether `like` holds anything to fill. Plain data is returned as it was saved."""
    if like is None or isinstance(like, str | int | float):
        return False
    if adapter_of(like) or isinstance(like, PerRank) or containers.stateful(like):
        return True
    container = containers.take_apart(like)
    return container is not None and any_state(container.children.values())


def needs_all_ranks(tree: Any, depth: int = 0) -> bool:
    """Whether all ranks must take part in saving or filling the tree."""
    if isinstance(tree, PerRank):
        return True
    if adapter := adapter_of(tree):
        return adapter.is_split(tree)
    inner: Iterable[Any] = ()
    if handle := containers.stateful(tree):
        inner = [*handle.parameters, (handle.template or handle.state)()]
    elif container := containers.take_apart(tree):
        inner = container.children.values()
    return depth < tree_nodes.MAX_DEPTH and any(
        needs_all_ranks(child, depth + 1) for child in inner
    )


def any_state(children: Iterable[Any]) -> bool:
    return any(map(holds_state, children))


@dataclass(frozen=True, slots=True)
class Leaf:
    """One array of the tree, with the blocks of it that this rank holds."""

    info: ArrayInfo
    blocks: list[Block]
    owner: int | None  # The only rank whose copy is stored. None: the blocks name their holders.
    private: bool  # True inside a PerRank, so other ranks do not know the array.


@dataclass
class FlatTree:
    """One rank's view of a tree. Per-rank nodes stay empty until `saving.merge` fills them."""

    rank: int
    tree: Node = None
    extras: Node = None
    leaves: dict[str, Leaf] = field(default_factory=dict)
    per_rank: dict[str, Node] = field(
        default_factory=dict
    )  # This rank's entries for the per-rank nodes, in tree order.
    is_tied: bool = False  # True if the tree can be restored only at this world size.

    def private_arrays(self) -> dict[str, ArrayInfo]:
        return {name: leaf.info for name, leaf in self.leaves.items() if leaf.private}


@chunk_threads.gc_paused()
def flatten_tree(tree: Any, rank: int, extras: Any = None) -> FlatTree:
    """Raises TypeError, with the path, for a leaf that cannot be stored."""
    walker = _TreeWalker(FlatTree(rank))
    # A top-level key is its tensor's name, so no nested path may take that name first.
    if isinstance(tree, dict):
        walker.reserved.update(key for key in tree if isinstance(key, str))
    walker.flat.tree = walker.walk(tree, "", 0, False)
    walker.flat.is_tied = walker.needs_same_world_size
    walker.flat.extras = walker.walk(extras, _EXTRAS, 0, False)
    walker.name_parameters()
    return walker.flat


class _TreeWalker:
    def __init__(self, flat: FlatTree) -> None:
        self.flat = flat
        self.reserved: set[str] = set()
        self.needs_same_world_size = False
        # The arrays are kept alive here, so that a new array cannot reuse a freed one's identity.
        self._seen: dict[Hashable, tuple[str, Any]] = {}
        self._parameters: list[tuple[tree_nodes.Parameter, Any]] = []

    def name_parameters(self) -> None:
        """Name each optimizer's parameters. This runs last, as a model may follow its optimizer."""
        for parameter, tensor in self._parameters:
            shared = self._seen.get((identity_of(tensor), None, False))
            parameter.array = shared[0] if shared else None

    def walk(self, value: Any, path: str, depth: int, private: bool) -> Node:
        if depth > tree_nodes.MAX_DEPTH:
            raise _cannot_store(
                path[:200], f"nested over {tree_nodes.MAX_DEPTH} deep, or contains itself"
            )
        # The most common cases come first, because this walk dominates a small model's snapshot.
        if values.is_plain_json(value):
            plain: Node = value
            return plain
        if type(value) in (dict, list, tuple) and (container := containers.take_apart(value)):
            return self._container(container, path, depth + 1, private)
        if adapter := adapter_of(value):
            owner = self.flat.rank if private else None
            return self._array(adapter, value, path, depth, owner, private)
        try:
            return values.encode(value)
        except values.NotAValue:
            pass
        except TypeError as error:
            raise _cannot_store(path, str(error)) from None
        if isinstance(value, PerRank):
            self.needs_same_world_size |= not (value.reset or private)
            return self._per_rank(value.value, path, depth, private, buffer=False)
        if isinstance(value, ModuleBuffer):
            return self._buffer(value, path, depth, private)
        if handle := containers.stateful(value):
            parameters = tuple(
                tree_nodes.Parameter(tuple(each.shape)) for each in handle.parameters
            )
            self._parameters += zip(parameters, handle.parameters, strict=True)
            state = self.walk(handle.state(), path, depth + 1, private)
            return tree_nodes.ObjectNode(state, handle.optimizer, parameters)
        if container := containers.take_apart(value):
            return self._container(container, path, depth + 1, private)
        raise _cannot_store(
            path,
            f"a {type(value).__qualname__}, and nothing is pickled. Use arrays, plain values "
            "and containers, or give it state_dict() and load_state_dict()",
        )

    def _container(self, of: containers.Container, path: str, depth: int, private: bool) -> Node:
        for key, child in of.children.items():
            if isinstance(of.node, tree_nodes.ItemsNode):
                of.node.items.append(self.walk(child, tree_nodes.join(path, key), depth, private))
            elif values.is_plain_json(key):
                inner = tree_nodes.join(path, key)
                of.node.items.append((key, self.walk(child, inner, depth, private)))
            else:
                stored = _key(key, path, depth)
                inner = tree_nodes.join(path, tree_nodes.label(stored))
                of.node.items.append((stored, self.walk(child, inner, depth, private)))
        return of.node

    def _buffer(self, buffer: ModuleBuffer, path: str, depth: int, private: bool) -> Node:
        adapter = adapter_of(buffer.value)
        if private or adapter is None or adapter.is_split(buffer.value):
            return self.walk(buffer.value, path, depth, private)
        if buffer.by_rank:
            return self._per_rank(buffer.value, path, depth, private, buffer=True)
        return self._array(adapter, buffer.value, path, depth, 0, private)

    def _per_rank(self, value: Any, path: str, depth: int, private: bool, buffer: bool) -> Node:
        if private:
            return self.walk(value, path, depth, private)
        name = _unused_name(path, self.flat.per_rank, set())
        self.flat.per_rank[name] = self.walk(value, path, depth + 1, True)
        return tree_nodes.PerRankNode([], buffer)

    def _array(
        self, adapter: Adapter, array: Any, path: str, depth: int, owner: int | None, private: bool
    ) -> Node:
        try:
            info = adapter.describe(array)
            if len(info.shape) > manifest.MAX_AXES:
                raise TypeError(f"an array with over {manifest.MAX_AXES} axes")
            identity = adapter.identity(array)
            if identity is not None and (identity, owner, private) in self._seen:
                return tree_nodes.ArrayNode(self._seen[identity, owner, private][0])
            if private and adapter.is_split(array):
                raise TypeError("sharded over the ranks already; take it out of PerRank")
            leaf = Leaf(info, adapter.blocks(array), owner, private)
        except TypeError as error:
            raise _cannot_store(path, str(error)) from None
        wanted = encodable(path or "value") + (f"@rank{self.flat.rank}" if private else "")
        name = _unused_name(wanted, self.flat.leaves, self.reserved if depth > 1 else set())
        self.flat.leaves[name] = leaf
        self._seen[identity, owner, private] = name, array
        return tree_nodes.ArrayNode(name)


def _key(key: Any, path: str, depth: int) -> Node:
    if isinstance(key, tuple) and depth < tree_nodes.MAX_DEPTH:
        return tree_nodes.ItemsNode("tuple", [_key(part, path, depth + 1) for part in key])
    try:
        return values.encode(key)
    except values.NotAValue:
        raise _cannot_store(path, f"keyed by a {type(key).__qualname__}; use plain keys") from None


def _unused_name(wanted: str, taken: dict[str, Any], reserved: set[str]) -> str:
    name, number = wanted, 1
    while name in taken or name in reserved or name == "__metadata__":
        number += 1
        name = f"{wanted}~{number}"
    return name


def _cannot_store(path: str, reason: str) -> TypeError:
    return TypeError(f"cannot store {path or 'the tree'}: it is {reason}")
