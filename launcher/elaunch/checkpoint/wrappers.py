"""Wrappers that say which ranks own a part of the state."""

from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

T = TypeVar("T")


@dataclass(eq=False)
class PerRank(Generic[T]):
    """Marks state that differs by rank, such as a streaming loader.

    Restoring sets `value`. Another world size is refused, unless `reset` is true:
    then `value` is left as it is.
    """

    value: T
    reset: bool = field(default=False, kw_only=True)


@dataclass(frozen=True, eq=False)
class Buffer:
    """A module's buffer: stored from rank 0, as DDP broadcasts it, or else by rank."""

    value: Any
    by_rank: bool


@dataclass(frozen=True, eq=False)
class Beside:
    """In a template: arrays missing from `value` are laid out like `array` if they match it."""

    value: Any
    array: Any
