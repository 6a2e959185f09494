"""Finds versions, environment variables and compiled programs that differ between ranks."""

from collections.abc import Iterable

from elaunch.protocol.text import format_ranks, shorten

# A rank reports all of its variables together with this fact, so any that it omits is unset.
_ALWAYS_REPORTED = "Python"
_PROGRAM = "compiled program"
_MAX_VALUES, _MAX_VALUE_LENGTH = 4, 120


class RankDifferences:
    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._facts: dict[str, dict[int, str]] = {}  # by fact, then by rank

    def add(self, rank: int, facts: dict[str, str]) -> list[str]:
        """Returns the differences in those facts that all ranks have now reported."""
        for name, value in facts.items():
            self._facts.setdefault(name, {})[rank] = value
        complete = [name for name in facts if len(self._facts[name]) == self._world_size]
        if _ALWAYS_REPORTED in complete:
            complete += [name for name in self._facts if name.isupper() and name not in complete]
        return self._lines(complete)

    def lines(self) -> list[str]:
        return self._lines(self._facts)

    def odd_programs(self) -> list[int]:
        """Returns the ranks that have compiled a different program from the majority."""
        names = (name for name in self._facts if name.startswith(_PROGRAM))
        return sorted({rank for name in names for rank in minority(self._by_value(name).values())})

    def _by_value(self, name: str) -> dict[str, list[int]]:
        values = self._facts[name]
        if name.isupper():
            values = dict.fromkeys(self._facts.get(_ALWAYS_REPORTED, ()), "unset") | values
        ranks: dict[str, list[int]] = {}
        for rank, value in sorted(values.items()):
            ranks.setdefault(value, []).append(rank)
        return ranks

    def _lines(self, names: Iterable[str]) -> list[str]:
        lines = []
        for name in names:
            groups = sorted(self._by_value(name).items(), key=lambda group: len(group[1]))
            if len(groups) > 1:
                parts = [f"{shorten(v, _MAX_VALUE_LENGTH)} on {format_ranks(r)}" for v, r in groups]
                more = "; …" if len(parts) > _MAX_VALUES else ""
                lines.append(f"ranks differ in {name}: {'; '.join(parts[:_MAX_VALUES])}{more}")
        return lines


def minority(groups: Iterable[list[int]]) -> list[int]:
    """Returns the ranks outside the majority group, or none if no group has a majority."""
    *others, largest = sorted(groups, key=len) or [[]]
    rest = sorted(rank for group in others for rank in group)
    return rest if len(largest) > len(rest) else []
