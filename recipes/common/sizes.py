"""A recipe's size, with the user's own settings in place of its defaults."""

import dataclasses
from typing import Any, TypeVar

Size = TypeVar("Size")


def with_settings(size: Size, settings: object) -> Size:
    """Both are dataclasses. A setting that is not None replaces the size's field of its name."""
    fields: Any = size
    given = {name: getattr(settings, name, None) for name in vars(size)}
    given = {name: value for name, value in given.items() if value is not None}
    resolved: Size = dataclasses.replace(fields, **given)
    return resolved
