"""Walks and builds trees of dicts, lists and tuples. A leaf's key is its path, joined with dots."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from elaunch.protocol.errors import UsageError


def children(tree: Any) -> dict[Any, Any] | None:
    """Return None for a leaf."""
    if isinstance(tree, Mapping):
        return dict(tree)
    return dict(enumerate(tree)) if type(tree) in (list, tuple) else None


def rebuild(tree: Any, inner: dict[Any, Any]) -> Any:
    if type(tree) in (Counter, OrderedDict):  # A MultiStepLR, for one, needs its Counter.
        return type(tree)(inner)
    return inner if isinstance(tree, Mapping) else type(tree)(inner.values())


def join(key: str, label: object) -> str:
    return f"{key}.{label}" if key else str(label)


def leaves(tree: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    inner = children(tree)
    if inner is None:
        yield key, tree
    for label, child in (inner or {}).items():
        yield from leaves(child, join(key, label))


def map_leaves(tree: Any, change: Callable[[str, Any], Any], key: str = "") -> Any:
    inner = children(tree)
    if inner is None:
        return change(key, tree)
    return rebuild(tree, {k: map_leaves(it, change, join(key, k)) for k, it in inner.items()})


def from_paths(pairs: Iterable[tuple[Sequence[str | int], Any]]) -> Any:
    """Nest the values. A level whose keys are 0 to n-1 becomes a list."""
    groups: dict[str | int, list[tuple[Sequence[str | int], Any]]] = {}
    for (first, *rest), value in pairs:
        groups.setdefault(first, []).append((rest, value))
    tree = {}
    for key, group in groups.items():
        if all(rest for rest, _ in group):
            tree[key] = from_paths(group)
        elif len(group) == 1:
            tree[key] = group[0][1]
        else:
            raise UsageError(f"{key!r} is the name of both a value and a group of values")
    is_list = tree and tree.keys() == set(range(len(tree)))
    return [tree[position] for position in range(len(tree))] if is_list else tree
