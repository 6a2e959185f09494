"""The rule by which the pruner keeps a span of steps. The policy relies on it too."""

from collections.abc import Collection


def steps_covering(steps: Collection[int], first: int, last: int) -> set[int]:
    """The newest of `steps` at or before `first`, and all from there to `last`."""
    oldest = max((step for step in steps if step <= first), default=first)
    return {step for step in steps if oldest <= step <= last}
