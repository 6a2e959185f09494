"""A committed tree's arrays on their devices: whether they are ready, alive and new."""

import sys
import weakref
from collections.abc import Iterator
from typing import Any


class StaleTreeWatch:
    """Spots a loop that commits the JAX tree it began with, and so would never save its work."""

    def __init__(self) -> None:
        self._last: tuple[int, list[weakref.ref[Any]]] | None = None

    def unchanged(self, state: Any, commit: int) -> bool:
        """Walking a large tree takes time, so this looks at two commits in a thousand."""
        jax = sys.modules.get("jax")
        if jax is None or commit % 1000 > 1:
            return False
        arrays = list(_jax_arrays(jax, state))
        last, self._last = self._last, (commit, [weakref.ref(array) for array in arrays])
        if not arrays or last is None or (last[0], len(last[1])) != (commit - 1, len(arrays)):
            return False
        return all(ref() is array for ref, array in zip(last[1], arrays, strict=True))


def was_donated(state: Any) -> bool:
    """Whether a later step has used up some of the tree's JAX arrays."""
    jax = sys.modules.get("jax")
    return jax is not None and any(array.is_deleted() for array in _jax_arrays(jax, state))


def wait_for_devices(state: Any) -> None:
    """Python runs ahead of them. That wait is the step's own time, and no cost of a save."""
    if jax := sys.modules.get("jax"):
        for array in _jax_arrays(jax, state):
            if not array.is_deleted():
                array.block_until_ready()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _jax_arrays(jax: Any, tree: Any) -> Iterator[Any]:
    """Unlike `jax.tree.leaves`, this copes with dict keys that cannot be sorted."""
    for leaf in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, dict)):
        if isinstance(leaf, dict):
            yield from _jax_arrays(jax, list(leaf.values()))
        elif isinstance(leaf, jax.Array):
            yield leaf
