"""How large a config may become, so that a few lines cannot expand without end."""

from dataclasses import dataclass
from typing import Any

import yaml

MAX_DEPTH = 64  # OmegaConf reaches Python's recursion limit at about 75
MAX_VALUES = 50_000  # more than fit into the settings that a rank can be given
MAX_CHARACTERS = 4_000_000
MAX_INTERPOLATIONS = 20_000
MAX_DEFAULTS = 256

TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep, or contains itself"
_MERGE_KEY = "tag:yaml.org,2002:merge"


class LimitError(ValueError):
    """The caller adds the name of the file or the setting."""


@dataclass(frozen=True)
class Size:
    """A sum that would be over a limit raises LimitError."""

    values: int = 0
    characters: int = 0
    interpolations: int = 0
    depth: int = 0

    def __add__(self, other: "Size") -> "Size":
        total = Size(
            self.values + other.values,
            self.characters + other.characters,
            self.interpolations + other.interpolations,
            max(self.depth, other.depth),
        )
        for amount, limit, what in (
            (total.values, MAX_VALUES, "values"),
            (total.characters, MAX_CHARACTERS, "characters"),
            (total.interpolations, MAX_INTERPOLATIONS, "interpolations"),
        ):
            if amount > limit:
                raise LimitError(
                    f"it expands to more than {limit:,} {what}; use fewer nested aliases, "
                    "interpolations or defaults, and keep bulk data in a file of its own"
                )
        if total.depth > MAX_DEPTH:
            raise LimitError(TOO_DEEP)
        return total


def measure(data: Any) -> Size:
    """The expanded size of plain data or of a YAML node, found without expanding it."""
    sizes: dict[int, Size | None] = {}  # None while its parts are being measured

    def size_of(item: Any) -> Size:
        content = item.value if isinstance(item, yaml.Node) else item
        if not isinstance(content, dict | list | tuple):
            text = str(content)
            return Size(1, len(text), text.count("${"))
        if id(item) not in sizes:
            sizes[id(item)] = None
            sizes[id(item)] = size_of_parts(item, content)
        if (size := sizes[id(item)]) is None:
            raise LimitError("it has an alias inside the anchor that the alias refers to")
        return size

    def size_of_parts(item: Any, content: Any) -> Size:
        if isinstance(item, dict | yaml.MappingNode):
            pairs = content.items() if isinstance(item, dict) else content
        else:
            pairs = (("", part) for part in content)
        total = Size(values=1, depth=1)
        for key, value in pairs:
            name, part = size_of(key), size_of(value)
            if getattr(key, "tag", None) == _MERGE_KEY:  # its keys join this level
                depth = part.depth - isinstance(value, yaml.SequenceNode)
            else:
                depth = part.depth + 1
            values, characters = part.values + name.values - 1, part.characters + name.characters
            total += Size(values, characters, part.interpolations, depth)
        return total

    return Size() + size_of(data)


def limited(loader: Any) -> Any:
    """A YAML loader that measures a document before it expands its aliases and merge keys."""

    class Limited(loader):  # type: ignore[misc]
        def construct_document(self, node: yaml.Node) -> Any:
            measure(node)
            return super().construct_document(node)

    return Limited
