"""What a live tree holds, found by looking through it."""

from collections.abc import Iterable
from typing import Any

from elaunch.checkpoint import containers, nodes, objects
from elaunch.checkpoint.arrays import adapter_of
from elaunch.checkpoint.marks import PerRank


def holds_state(like: Any) -> bool:
    """Whether there is anything in it to fill. Plain data just comes back as it was saved."""
    if like is None or isinstance(like, str | int | float):
        return False
    if adapter_of(like) or isinstance(like, PerRank) or objects.stateful(like):
        return True
    container = containers.take_apart(like)
    return container is not None and any_state(container.children.values())


def needs_all_ranks(tree: Any, depth: int = 0) -> bool:
    """Whether saving or filling the tree is a job that all ranks share."""
    if isinstance(tree, PerRank):
        return True
    if adapter := adapter_of(tree):
        return adapter.is_split(tree)
    inner: Iterable[Any] = ()
    if handle := objects.stateful(tree):
        inner = [*handle.parameters, (handle.template or handle.state)()]
    elif container := containers.take_apart(tree):
        inner = container.children.values()
    return depth < nodes.MAX_DEPTH and any(needs_all_ranks(child, depth + 1) for child in inner)


def any_state(children: Iterable[Any]) -> bool:
    return any(map(holds_state, children))
