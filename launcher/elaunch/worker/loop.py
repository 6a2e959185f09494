"""What `job.steps` returns, and the things about a loop that Python makes hard to see."""

import dis
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any


class Steps:
    """Not itself a generator: one that a progress bar kept hold of would never see the `break`."""

    def __init__(self, iterate: Callable[[], Iterator[int]], remaining: int | None) -> None:
        self._iterate = iterate
        self._remaining = remaining

    def __iter__(self) -> Iterator[int]:
        return self._iterate()

    def __len__(self) -> int:
        if self._remaining is None:
            raise TypeError("job.steps(None) has no length")
        return self._remaining


def closed_by_break() -> bool:
    """Called in a generator that is being closed: was its loop left by `break` or `return`?

    An exception closes it in just the same way, and is hidden from it. But only a deliberate exit
    drops the iterator with an instruction of its own; every other frame is in the midst of a call.
    """
    frame = inspect.currentframe()
    while frame:
        if dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("POP_TOP", "POP_ITER"):
            return True
        frame = frame.f_back
    return False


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
