"""Refuse bad settings. A schema's `check` calls these, so nothing here may import a framework."""

import importlib.util
import math
from collections.abc import Callable

from elaunch import UsageError


def positive(settings: object, *names: str) -> None:
    """Each named setting is above zero and finite, or None."""
    _each(settings, names, "a positive number", lambda value: 0 < value < math.inf)


def zero_or_more(settings: object, *names: str) -> None:
    _each(settings, names, "zero or more", lambda value: 0 <= value < math.inf)


def fraction(settings: object, *names: str) -> None:
    _each(settings, names, "at least 0 and below 1", lambda value: 0 <= value < 1)


def installed(needed_by: str, *packages: str, extra: str) -> None:
    """Check the packages that one choice of settings needs. `entry.requires` lists the rest.

    `needed_by` is that choice, such as "recipe.framework=jax".
    """
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise UsageError(
            f"{needed_by} needs {' and '.join(missing)}. "
            f"Install it with: pip install 'elaunch[{extra}]'"
        )


def row_for_each_rank(batch_size: int, world_size: int) -> None:
    if batch_size < world_size:
        raise UsageError(
            f"a batch of {batch_size} cannot be shared by {world_size} ranks. "
            f"Set recipe.batch_size={world_size} or more."
        )


def _each(
    settings: object, names: tuple[str, ...], wanted: str, is_valid: Callable[[float], bool]
) -> None:
    for name in names:
        value = getattr(settings, name)
        if value is not None and not is_valid(value):
            raise UsageError(f"recipe.{name} must be {wanted}, not {value}")
