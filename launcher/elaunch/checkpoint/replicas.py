"""Checking that what the ranks should hold alike is alike."""

from collections.abc import Iterable, Iterator

import msgspec

from elaunch.checkpoint import tree_nodes
from elaunch.checkpoint.errors import ReplicaMismatch
from elaunch.checkpoint.flatten import FlatTree
from elaunch.checkpoint.manifest import ArrayInfo
from elaunch.checkpoint.tree_nodes import Node

_MAX_LISTED = 8


class TreeStructure(msgspec.Struct):
    """All of an outline that must be the same on every rank."""

    tree: Node
    arrays: dict[str, ArrayInfo]


def structure_of(outline: FlatTree) -> TreeStructure:
    shared = {name: leaf.info for name, leaf in outline.leaves.items() if not leaf.private}
    return TreeStructure(outline.tree, shared)


def require_same_structure(mine: TreeStructure, leaders: TreeStructure, rank: int) -> None:
    if msgspec.msgpack.encode(mine) == msgspec.msgpack.encode(leaders):
        return
    # Compared by path, since the order of a dict's keys may differ without harm.
    ours, theirs = (
        set(_describe_leaves(mine.tree, "", mine)),
        set(_describe_leaves(leaders.tree, "", leaders)),
    )
    if differing := sorted({path for path, _ in ours ^ theirs}):
        raise mismatch(differing, 0, rank)


def canonical_form(shape: TreeStructure) -> list[tuple[str, str]]:
    """Equal for shapes that are the same."""
    return sorted(_describe_leaves(shape.tree, "", shape))


def mismatch(paths: Iterable[str], rank: int, other: int) -> ReplicaMismatch:
    listed = [path or "the tree" for path in dict.fromkeys(paths)]
    more = f" and {len(listed) - _MAX_LISTED} more" if len(listed) > _MAX_LISTED else ""
    return ReplicaMismatch(
        f"rank {rank} and rank {other} hold different values at {', '.join(listed[:_MAX_LISTED])}"
        f"{more}, so nothing was stored. State is taken to be the same on every rank: wrap what "
        "differs by design in elaunch.PerRank(...)"
    )


def _describe_leaves(node: Node, path: str, shape: TreeStructure) -> Iterator[tuple[str, str]]:
    inner = list(tree_nodes.children(node))
    if isinstance(node, tree_nodes.ArrayNode):
        yield path, repr((node.name, shape.arrays.get(node.name)))
    elif not inner:
        yield path, repr(node)
    for label, child in inner:
        yield from _describe_leaves(child, tree_nodes.join(path, label), shape)
