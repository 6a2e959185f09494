"""Plans how a stored tree is loaded into a live one.

Planning changes nothing. It finds where each array goes, and every path that does not match. The
arrays are read after that, and the tree is built last.
"""

import contextlib
import enum
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from elaunch.checkpoint import containers, tree_nodes, values
from elaunch.checkpoint.arrays import Adapter, LoadTarget, adapter_for, adapter_of, identity_of
from elaunch.checkpoint.errors import DamagedCheckpoint, StateMismatch
from elaunch.checkpoint.flatten import any_state, holds_state
from elaunch.checkpoint.manifest import ArrayInfo
from elaunch.checkpoint.plugins import Stateful
from elaunch.checkpoint.tree_nodes import LaidOutLike, Node, PerRank
from elaunch.protocol.text import count

Builder = Callable[[], Any]
_MAX_LISTED = 20


@dataclass
class Mismatches:
    """The paths at which the stored tree does not match the live one."""

    missing: list[str] = field(default_factory=list)
    extra: list[str] = field(default_factory=list)
    wrong_shape: list[str] = field(default_factory=list)  # Each path is followed by its problem.

    def require_none(self) -> None:
        lines = [
            *_section("missing from the checkpoint", self.missing),
            *_section("extra in the checkpoint", self.extra),
            *_section("misshapen", self.wrong_shape),
        ]
        if lines:
            title = "the stored state does not fit; nothing was changed"
            raise StateMismatch("\n".join([title, *lines]))


def _section(title: str, paths: list[str]) -> list[str]:
    if not paths:
        return []
    lines = [f"  {title}:", *(f"    {path}" for path in paths[:_MAX_LISTED])]
    if len(paths) > _MAX_LISTED:
        lines.append(f"    and {len(paths) - _MAX_LISTED} more")
    return lines


class PlannedRead:
    """One stored array, and the memory that will receive it."""

    __slots__ = ("_allocate", "_array", "_target", "name")

    def __init__(self, name: str, allocate: Callable[[], LoadTarget]) -> None:
        self.name = name
        self._allocate = allocate
        self._target: LoadTarget | None = None
        self._array: Any = None

    def target(self) -> LoadTarget:
        self._target = self._target or self._allocate()
        return self._target

    def build(self) -> Any:
        if self._array is None:
            self._array = self.target().finish()
            self._target = None
        return self._array


@dataclass(frozen=True)
class _Scope:
    strict: bool = True  # False inside the state of an object that checks that state itself.
    private: bool = False  # True inside a PerRank.
    in_place: bool = True
    beside: Any = None


class LoadPlanner:
    """Matches stored nodes with a live tree, and lists the arrays to read in `reads`."""

    def __init__(self, arrays: dict[str, ArrayInfo], rank: int, world_size: int) -> None:
        self.reads: list[PlannedRead] = []
        self._arrays = arrays
        self._rank, self._world_size = rank, world_size
        self._mismatches = Mismatches()
        self._reads_by_identity: dict[Hashable, PlannedRead] = {}
        self._parameters: list[tuple[str, tree_nodes.Parameter, Any]] = []

    def plan(self, node: Node, like: Any, path: str = "") -> Builder:
        """Return a function that builds the tree once all `reads` are done.

        With `like=None`, the tree is built as it was stored. Raises StateMismatch.
        """
        build = self._plan(node, like, path, _Scope())
        self._check_parameters()
        self._mismatches.require_none()
        return build

    def _plan(self, node: Node, like: Any, path: str, scope: _Scope) -> Builder:
        if isinstance(like, LaidOutLike):
            return self._plan(node, like.value, path, replace(scope, beside=like.array))
        if isinstance(node, tree_nodes.PerRankNode) or isinstance(like, PerRank):
            return self._per_rank(node, like, path, scope)
        adapter = adapter_of(like)
        if isinstance(node, tree_nodes.ArrayNode) and adapter:
            return self._array(node.name, adapter, like, path, scope)
        if like is not None and not adapter and (handle := containers.stateful(like)):
            return self._object(node, handle, like, path, scope)
        if isinstance(node, tree_nodes.ObjectNode):
            return self._plan(node.state, like, path, scope)
        container = None if like is None or adapter else containers.take_apart(like)
        if isinstance(node, tree_nodes.ItemsNode | tree_nodes.KeyedNode) and container:
            return self._container(node, container, path, scope)
        # A counter that starts as a Python number becomes an array when it passes through jit.
        is_count = isinstance(node, int | float) and adapter and identity_of(like) is None
        if scope.strict and holds_state(like) and not (is_count and like.shape == ()):
            return self._wrong_shape(
                path, f"stored {self._describe(node)}, wanted {_describe_live(like)}"
            )
        match node:
            case tree_nodes.ItemsNode() | tree_nodes.KeyedNode():
                return self._container(node, None, path, scope)
            case tree_nodes.ArrayNode():
                return self._new_array(node.name, scope)
        value = values.decode(node) if isinstance(node, tree_nodes.ValueNode) else node
        if isinstance(like, enum.Enum):
            with contextlib.suppress(ValueError):
                value = type(like)(value)
        return lambda: value

    def _array(self, name: str, adapter: Adapter, like: Any, path: str, scope: _Scope) -> Builder:
        stored = self._arrays[name]
        try:
            wanted = adapter.describe(like)
        except TypeError as error:
            return self._wrong_shape(path, f"cannot fill {error}")
        identity = adapter.identity(like)
        earlier = self._reads_by_identity.get(identity)
        if stored != wanted and str(stored) != str(wanted):  # The frameworks may differ.
            problem = f"stored {stored}, wanted {wanted}"
        elif not scope.in_place and identity is not None:
            return self._new_array(name, replace(scope, beside=like))
        elif earlier and earlier.name != name:
            problem = f"tied to {earlier.name}, but the two were stored apart"
        else:
            read = earlier or self._add_read(
                identity, name, partial(adapter.target_like, like, stored)
            )
            return read.build
        return self._wrong_shape(path, problem) if scope.strict else self._new_array(name, scope)

    def _new_array(self, name: str, scope: _Scope) -> Builder:
        info = self._arrays[name]
        adapter = adapter_for(info.kind)
        key = ("new", name)
        allocate = partial(adapter.new_target, info, scope.beside)
        read = self._reads_by_identity.get(key) or self._add_read(key, name, allocate)
        return read.build

    def _add_read(
        self, key: Hashable | None, name: str, allocate: Callable[[], LoadTarget]
    ) -> PlannedRead:
        read = PlannedRead(name, allocate)
        self.reads.append(read)
        if key is not None:
            self._reads_by_identity[key] = read
        return read

    def _object(self, node: Node, handle: Stateful, like: Any, path: str, scope: _Scope) -> Builder:
        # A stored state dict can be loaded into the object that it came from.
        if not isinstance(node, tree_nodes.ObjectNode | tree_nodes.KeyedNode):
            return self._wrong_shape(
                path, f"stored {self._describe(node)}, wanted {_describe_live(like)}"
            )
        stored = node.state if isinstance(node, tree_nodes.ObjectNode) else node
        if problem := handle.find_mismatch(stored):
            return self._wrong_shape(path, problem)
        if isinstance(node, tree_nodes.ObjectNode) and node.optimizer and handle.optimizer:
            if node.optimizer != handle.optimizer:
                return self._wrong_shape(
                    path, f"stored {node.optimizer}, wanted {handle.optimizer}"
                )
            for number, pair in enumerate(zip(node.parameters, handle.parameters, strict=False)):
                self._parameters.append((tree_nodes.join(path, f"state/{number}"), *pair))
        inside = replace(scope, strict=handle.strict, in_place=handle.template is not None)
        state = self._plan(stored, (handle.template or handle.state)(), path, inside)

        def build() -> Any:
            handle.load(state())
            return like

        return build

    def _check_parameters(self) -> None:
        """Check each optimizer's parameters.

        This runs last, as a model may follow its optimizer.
        """
        for path, stored, tensor in self._parameters:
            read = self._reads_by_identity.get(identity_of(tensor))
            if stored.shape != tuple(tensor.shape):
                theirs, ours = f"shape {list(stored.shape)}", f"shape {list(tensor.shape)}"
            elif read and stored.array and read.name != stored.array and "@rank" not in read.name:
                theirs, ours = stored.array, read.name
            else:
                continue
            self._wrong_shape(path, f"stored for the parameter of {theirs}, wanted for {ours}")

    def _container(
        self,
        node: tree_nodes.ItemsNode | tree_nodes.KeyedNode,
        like: containers.Container | None,
        path: str,
        scope: _Scope,
    ) -> Builder:
        stored = _stored_children(node)
        wanted = like.children if like else {}
        # An enum is stored as its value.
        if members := {key.value: key for key in wanted if isinstance(key, enum.Enum)}:
            stored = {members.get(key, key): child for key, child in stored.items()}
        if like and stored.keys() != wanted.keys() and _needs_its_keys(like, scope):
            self._mismatches.missing += [
                tree_nodes.join(path, k) for k in wanted if k not in stored
            ]
            self._mismatches.extra += [tree_nodes.join(path, k) for k in stored if k not in wanted]
            stored = {key: child for key, child in stored.items() if key in wanted}
        builds = {
            key: self._plan(child, wanted.get(key), tree_nodes.join(path, key), scope)
            for key, child in stored.items()
        }

        def build() -> Any:
            children = {key: child() for key, child in builds.items()}
            if like and like.rebuild and (like.fixed or type(node) is type(like.node)):
                return like.rebuild(children)
            return containers.put_together(node, children)

        return build

    def _per_rank(self, node: Node, like: Any, path: str, scope: _Scope) -> Builder:
        inside = replace(scope, private=True)
        mine: Node
        if not isinstance(node, tree_nodes.PerRankNode):
            if not scope.private:
                return self._wrong_shape(path, "stored once for all ranks, wanted PerRank")
            mine = node
        elif len(node.ranks) == self._world_size and like is not None:
            mine = node.ranks[self._rank]
        elif node.buffer:
            mine = node.ranks[0]
        elif like is None:
            builds = [self._plan(entry, None, path, inside) for entry in node.ranks]
            return lambda: [build() for build in builds]
        elif isinstance(like, PerRank) and like.reset:
            return lambda: like
        else:
            return self._wrong_shape(
                path,
                f"stored by {count(len(node.ranks), 'rank')}, wanted by {self._world_size}; "
                "PerRank(..., reset=True) keeps its initial value instead",
            )
        if not isinstance(like, PerRank):
            return self._plan(mine, like, path, inside)
        value = self._plan(mine, like.value, path, inside)

        def build() -> Any:
            like.value = value()
            return like

        return build

    def _wrong_shape(self, path: str, problem: str) -> Builder:
        self._mismatches.wrong_shape.append(f"{path or 'the tree'}: {problem}")
        return lambda: None

    def _describe(self, node: Node) -> str:
        match node:
            case tree_nodes.ArrayNode():
                return str(self._arrays[node.name])
            case tree_nodes.ItemsNode() | tree_nodes.KeyedNode() | tree_nodes.ValueNode():
                return f"a {node.kind}"
        return repr(node)[:40]


def _needs_its_keys(like: containers.Container, scope: _Scope) -> bool:
    """Whether the stored keys must match. Plain data may be loaded with different keys."""
    return like.fixed or (scope.strict and any_state(like.children.values()))


def _describe_live(like: Any) -> str:
    return "an array" if adapter_of(like) else f"a {type(like).__name__}"


def _stored_children(node: tree_nodes.ItemsNode | tree_nodes.KeyedNode) -> dict[Any, Node]:
    if isinstance(node, tree_nodes.ItemsNode):
        return dict(enumerate(node.items))
    return {_key(key): child for key, child in node.items}


def _key(node: Node) -> Hashable:
    match node:
        case tree_nodes.ItemsNode(kind="tuple"):
            return tuple(map(_key, node.items))
        case tree_nodes.ValueNode() if isinstance(key := values.decode(node), Hashable):
            return key
        case None | bool() | int() | float() | str():
            return node
    raise DamagedCheckpoint("the manifest holds a key that no dict could have")
