"""A committed tree's arrays on their devices: whether they are ready, alive and new."""

import weakref
from typing import Any

from elaunch import frameworks


class StaleTreeWatch:
    """Spots a loop that commits the JAX tree it began with, and so would never save its work."""

    def __init__(self) -> None:
        self._last: tuple[int, list[weakref.ref[Any]]] | None = None

    def unchanged(self, state: Any, commit: int) -> bool:
        """Walking a large tree takes time, so this looks at two commits in a thousand."""
        if commit % 1000 > 1:
            return False
        arrays = [a for each in frameworks.imported() for a in each.immutable_arrays(state)]
        last, self._last = self._last, (commit, [weakref.ref(array) for array in arrays])
        if not arrays or last is None or (last[0], len(last[1])) != (commit - 1, len(arrays)):
            return False
        return all(ref() is array for ref, array in zip(last[1], arrays, strict=True))


def was_donated(state: Any) -> bool:
    return any(framework.was_donated(state) for framework in frameworks.imported())


def wait_for_devices(state: Any) -> None:
    """Python runs ahead of them. That wait is the step's own time, and no cost of a save."""
    for framework in frameworks.imported():
        framework.wait_for_devices(state)
