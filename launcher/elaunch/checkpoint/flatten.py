"""Flattens a live tree into stored nodes and the arrays that they name, without copying data."""

import itertools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from elaunch.checkpoint import chunk_threads, containers, manifest, optimizers, tree_nodes, values
from elaunch.checkpoint.arrays import Adapter, adapter_of
from elaunch.checkpoint.finite import path_of
from elaunch.checkpoint.flat_tree import EXTRAS, UNNAMED, Copies, FlatTree, Leaf
from elaunch.checkpoint.plugins import Groups, Runtime, Stateful
from elaunch.checkpoint.tree_cache import Run, TreeCache, WalkedRun
from elaunch.checkpoint.tree_nodes import (
    KeyedNode,
    LaidOutLike,
    ModuleBuffer,
    Node,
    ObjectNode,
    PerRank,
    Selection,
    join,
)
from elaunch.protocol.text import encodable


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
    if isinstance(tree, LaidOutLike | ModuleBuffer):
        inner = [tree.value]
    elif isinstance(tree, Selection):
        inner = tree.items.values()
    elif handle := containers.stateful(tree):
        if handle.is_split:
            return True
        groups = handle.optimizer.groups if handle.optimizer else ()
        inner = [*itertools.chain(*groups), (handle.template or handle.state)()]
    elif container := containers.take_apart(tree):
        inner = container.children.values()
    return depth < tree_nodes.MAX_DEPTH and any(
        needs_all_ranks(child, depth + 1) for child in inner
    )


def any_state(children: Iterable[Any]) -> bool:
    return any(map(holds_state, children))


def child_path(path: str, key: Any) -> str:
    """Return the path of a container's child. Raises TypeError if the key cannot be stored."""
    return join(path, key if values.is_plain_json(key) else tree_nodes.label(_key(key, path, 0)))


@chunk_threads.gc_paused()
def flatten_tree(
    tree: Any,
    rank: int,
    extras: Any = None,
    *,
    to_resume: bool = False,
    cache: TreeCache | None = None,
) -> FlatTree:
    """Raises TypeError, with the path, for a leaf that cannot be stored.

    `to_resume` adds what only a running job needs: each object's `Runtime`, and where arrays are.
    """
    walker = _TreeWalker(tree, FlatTree(rank), to_resume, cache)
    # A top-level key is its tensor's name, so no nested path may take that name first.
    if isinstance(tree, dict):
        walker.reserved.update(key for key in tree if isinstance(key, str))
    walker.flat.tree = walker.walk(tree, "", 0, _Nesting())
    walker.finish()
    walker.flat.needs_same_world_size = walker.needs_same_world_size  # The extras do not count.
    walker.flat.extras = walker.walk(extras, EXTRAS, 0, _Nesting(in_object=True))
    return walker.flat


class _Nesting(NamedTuple):
    private: bool = False  # inside a PerRank
    in_object: bool = False
    in_record: bool = False


class _TreeWalker:
    def __init__(self, root: Any, flat: FlatTree, to_resume: bool, cache: TreeCache | None) -> None:
        self._root, self.flat = root, flat
        self.reserved: set[str] = set()
        self.needs_same_world_size = False
        self._to_resume, self._cache = to_resume, cache
        self._run_names: list[str] | None = None  # Inside a `Run`, the name of each array so far.
        # The arrays are kept alive here, so that a new array cannot reuse a freed one's identity.
        self._seen: dict[Hashable, tuple[str, Any]] = {}
        self._seen_by_runtimes: set[int] = set()
        self._postponed: list[Callable[[], None]] = []

    def finish(self) -> None:
        """Walk the optimizers' state. It needs the names of parameters, which may come later."""
        while self._postponed:
            self._postponed.pop(0)()

    def walk(self, value: Any, path: str, depth: int, scope: _Nesting) -> Node:
        if depth > tree_nodes.MAX_DEPTH:
            raise _cannot_store(
                path[:200], f"nested over {tree_nodes.MAX_DEPTH} deep, or contains itself"
            )
        # The most common cases come first, because this walk dominates a small model's snapshot.
        if values.is_plain_json(value):
            plain: Node = value
            return plain
        if type(value) in (dict, list, tuple) and (container := containers.take_apart(value)):
            return self._container(container, path, depth + 1, scope)
        if isinstance(value, PerRank):
            self.needs_same_world_size |= not (value.reset or scope.private)
            return self._per_rank(value.value, path, depth, scope, buffer=False)
        if adapter := adapter_of(value):
            return self._array(adapter, value, path, depth, Copies.REPLICATED, scope.private)
        if isinstance(value, ModuleBuffer):
            return self._buffer(value, path, depth, scope)
        if isinstance(value, LaidOutLike):  # It has no data yet, but an optimizer needs its name.
            self._seen[containers.identity_of(value.array), Copies.REPLICATED, False] = path, value
            return None
        try:
            if not containers.is_registered(value):
                return values.encode(value)
        except values.NotAValue:
            pass
        except TypeError as error:
            raise _cannot_store(path, str(error)) from None
        if handle := containers.stateful(value):
            if handle.refusal:
                raise _cannot_store(path, handle.refusal)
            self._note_instance(containers.class_name(value, handle), path, scope)
            return self._object(handle, path, depth + 1, scope)
        if container := containers.take_apart(value):
            if container.needs_like:
                self._note_instance(type(value).__qualname__, path, scope)
            elif container.node.kind == "namedtuple" and not scope.in_object:
                self.flat.named_tuples[path] = type(value).__qualname__
            if container.node.kind == "record":
                scope = scope._replace(in_record=True)
                container = containers.without_repeats(container, self._root)
            return self._container(container, path, depth + 1, scope)
        if scope.in_record and callable(value):  # such as an Equinox module's activation
            return values.function_node(value)
        raise _cannot_store(
            path,
            f"a {type(value).__qualname__}, and nothing is pickled. Use arrays, plain values "
            "and containers, give it state_dict() and load_state_dict(), or pass its class to "
            "elaunch.register_type",
        )

    def _note_instance(self, name: str, path: str, scope: _Nesting) -> None:
        if not scope.in_object:
            self.flat.instances[path] = name

    def _container(self, of: containers.Container, path: str, depth: int, scope: _Nesting) -> Node:
        keys, walked = [*of.children], 0
        if self._cache and self._run_names is None:
            for start, run in self._cache.runs_of(of.children):
                if signature := self._cache.signature_of(run):
                    self._children(of, keys[walked:start], path, depth, scope)
                    self._run(run, signature, of, path, depth, scope)
                    walked = start + len(run.keys)
        self._children(of, keys[walked:], path, depth, scope)
        return of.node

    def _children(
        self, of: containers.Container, keys: Iterable[Any], path: str, depth: int, scope: _Nesting
    ) -> None:
        for key in keys:
            child = of.children[key]
            if isinstance(of.node, tree_nodes.ItemsNode):
                of.node.items.append(self.walk(child, join(path, key), depth, scope))
            elif values.is_plain_json(key):
                of.node.items.append((key, self.walk(child, join(path, key), depth, scope)))
            else:
                stored = _key(key, path, depth)
                inner = join(path, tree_nodes.label(stored))
                of.node.items.append((stored, self.walk(child, inner, depth, scope)))

    def _run(
        self,
        run: Run,
        signature: Any,
        of: containers.Container,
        path: str,
        depth: int,
        scope: _Nesting,
    ) -> None:
        """Add what the last snapshot found in these children, or else walk them."""
        assert self._cache
        key = path, run.keys[0], type(of.node), scope
        tables: list[dict[Any, Any]] = [self.flat.leaves, self.flat.per_rank, self._seen]
        if walked := self._cache.find(key, signature):
            added: list[dict[Any, Any]] = [walked.leaves, walked.per_rank, walked.seen]
            # An earlier part of the tree may now have one of its names, or share one of its arrays.
            if all(
                old.keys().isdisjoint(new.keys()) for old, new in zip(tables, added, strict=True)
            ):
                for old, new in zip(tables, added, strict=True):
                    old.update(new)
                of.node.items.extend(walked.items)
                self._cache.keep(key, signature, walked, run.arrays)
                return
        sizes, first = [*map(len, tables)], len(of.node.items)
        names: list[str] = []
        self._run_names = names
        self._children(of, run.keys, path, depth, scope)
        self._run_names = None
        leaves, per_rank, seen = map(_added, tables, sizes)
        if len(names) == len(run.arrays) and leaves.keys() >= set(names):
            seen = {identity: (name, None) for identity, (name, _) in seen.items()}
            walked = WalkedRun(of.node.items[first:], names, leaves, per_rank, seen)
            self._cache.keep(key, signature, walked, run.arrays)

    def _fill(self, node: KeyedNode, items: Any, path: str, depth: int, scope: _Nesting) -> None:
        self._container(containers.Container(node, items), path, depth + 1, scope)

    def _object(self, handle: Stateful, path: str, depth: int, outer: _Nesting) -> Node:
        scope = _Nesting(outer.private, in_object=True)
        optimizer, runtime = handle.optimizer, handle.runtime if self._to_resume else None
        extra = KeyedNode("dict", []) if runtime else None
        state = handle.state()
        if optimizer and optimizers.has_standard_form(state, optimizer.groups):
            node = ObjectNode(KeyedNode("dict", []), optimizer.name, runtime=extra)
            self._postponed.append(
                lambda: self._optimizer(node, state, optimizer.groups, path, depth, scope)
            )
        else:
            name = optimizer.name if optimizer else ""
            node = ObjectNode(self.walk(state, path, depth, scope), name, runtime=extra)
            if not (handle.strict or optimizer):
                self.flat.opaque.append(path)
        if runtime and extra:
            if optimizer:  # Its runtime covers only the parameters that no module of the tree has.
                self._postponed.append(lambda: self._runtime(extra, runtime, path, depth, scope))
            else:
                self._runtime(extra, runtime, path, depth, scope)
        return node

    def _runtime(
        self, node: KeyedNode, runtime: Runtime, path: str, depth: int, scope: _Nesting
    ) -> None:
        self.flat.problems += [(path, problem) for problem in runtime.problems()]
        state = runtime.state(self._seen_by_runtimes)
        self._fill(node, state, join(path, tree_nodes.RUNTIME), depth, scope)

    def _optimizer(
        self, node: ObjectNode, state: Any, groups: Groups, path: str, depth: int, scope: _Nesting
    ) -> None:
        keys: dict[str | int, None] = {}
        for number, (tensors, group) in enumerate(zip(groups, state["param_groups"], strict=True)):
            labels = group.get("param_names") or [None] * len(tensors)
            for tensor, label in zip(tensors, labels, strict=True):
                array = self._name_of(tensor)
                key = path_of(array) if array and path_of(array) not in keys else len(keys)
                keys[key] = None
                if array is None:
                    self.flat.instances[join(path, f"state/{key}")] = UNNAMED
                shape = containers.shape_of(tensor)
                node.parameters.append(tree_nodes.Parameter(shape, array, key, number, label))
        stored = {
            **state,
            "state": {key: state["state"][n] for n, key in enumerate(keys) if n in state["state"]},
            "param_groups": [
                {name: value for name, value in group.items() if name not in optimizers.MEMBER_KEYS}
                for group in state["param_groups"]
            ],
        }
        assert isinstance(node.state, KeyedNode)
        self._fill(node.state, stored, path, depth, scope)

    def _name_of(self, tensor: Any) -> str | None:
        identity = containers.identity_of(tensor)
        for copies, private in (
            (Copies.REPLICATED, False),
            (Copies.OWN, True),
            (Copies.REPLICATED, True),
        ):
            if seen := self._seen.get((identity, copies, private)):
                return path_of(seen[0]) if private else seen[0]
        return None

    def _buffer(self, buffer: ModuleBuffer, path: str, depth: int, scope: _Nesting) -> Node:
        adapter = adapter_of(buffer.value)
        if scope.private or (adapter and adapter.is_split(buffer.value)):
            return self.walk(buffer.value, path, depth, scope)
        if buffer.by_rank:
            return self._per_rank(buffer.value, path, depth, scope, buffer=True)
        if adapter is None:
            return self.walk(buffer.value, path, depth, scope)
        return self._array(adapter, buffer.value, path, depth, Copies.FIRST, False)

    def _per_rank(self, value: Any, path: str, depth: int, scope: _Nesting, buffer: bool) -> Node:
        if scope.private:
            return self.walk(value, path, depth, scope)
        name = _unused_name(encodable(path), self.flat.per_rank, set())
        self.flat.per_rank[name] = self.walk(value, path, depth + 1, scope._replace(private=True))
        return tree_nodes.PerRankNode([name], buffer)

    def _array(
        self, adapter: Adapter, array: Any, path: str, depth: int, copies: Copies, private: bool
    ) -> Node:
        try:
            info = adapter.describe(array)
            if len(info.shape) > manifest.MAX_AXES:
                raise TypeError(f"an array with over {manifest.MAX_AXES} axes")
            place = adapter.place(array) if self._to_resume else ""
            suffix = ""
            if private and adapter.is_split(array):
                suffix = f"@rank{adapter.first_rank(array)}"  # The ranks of its mesh share it.
            elif private:
                suffix, copies = f"@rank{self.flat.rank}", Copies.OWN
            identity = adapter.identity(array)
            if identity is not None and (seen := self._seen.get((identity, copies, private))):
                return self._node(seen[0], place)
            leaf = Leaf(info, adapter.blocks(array), copies, private)
        except TypeError as error:
            raise _cannot_store(path, str(error)) from None
        wanted = encodable(path or "value") + suffix
        name = _unused_name(wanted, self.flat.leaves, self.reserved if depth > 1 else set())
        self.flat.leaves[name] = (
            self._cache.stand_in(name, leaf, adapter, array) if self._cache else leaf
        )
        if identity is not None:
            self._seen[identity, copies, private] = name, array
        return self._node(name, place)

    def _node(self, name: str, place: str) -> Node:
        if self._run_names is not None:
            self._run_names.append(name)
        return tree_nodes.ArrayNode(name, place)


def _added(table: dict[Any, Any], old_size: int) -> dict[Any, Any]:
    return dict([*itertools.islice(reversed(table.items()), len(table) - old_size)][::-1])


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
