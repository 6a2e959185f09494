"""Versions, settings and compiled programs that are not the same on all ranks."""

from collections.abc import Iterable

from elaunch.protocol.text import format_ranks, shorten

_ALWAYS_TOLD = "Python"  # with it a rank tells all of its variables, so any other is unset
_PROGRAM = "compiled program"
_MOST_VALUES, _LONGEST_VALUE = 4, 120


class RankDifferences:
    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._told: dict[str, dict[int, str]] = {}  # by fact, then by rank

    def add(self, rank: int, facts: dict[str, str]) -> list[str]:
        """The differences on which all ranks have now been heard."""
        for name, value in facts.items():
            self._told.setdefault(name, {})[rank] = value
        complete = [name for name in facts if len(self._told[name]) == self._world_size]
        if _ALWAYS_TOLD in complete:
            complete += [name for name in self._told if name.isupper() and name not in complete]
        return self._lines(complete)

    def lines(self) -> list[str]:
        return self._lines(self._told)

    def odd_programs(self) -> list[int]:
        """The ranks that have compiled another program than most."""
        names = (name for name in self._told if name.startswith(_PROGRAM))
        return sorted({rank for name in names for rank in minority(self._by_value(name).values())})

    def _by_value(self, name: str) -> dict[str, list[int]]:
        values = self._told[name]
        if name.isupper():
            values = dict.fromkeys(self._told.get(_ALWAYS_TOLD, ()), "unset") | values
        ranks: dict[str, list[int]] = {}
        for rank, value in sorted(values.items()):
            ranks.setdefault(value, []).append(rank)
        return ranks

    def _lines(self, names: Iterable[str]) -> list[str]:
        lines = []
        for name in names:
            groups = sorted(self._by_value(name).items(), key=lambda group: len(group[1]))
            if len(groups) > 1:
                told = [f"{shorten(v, _LONGEST_VALUE)} on {format_ranks(r)}" for v, r in groups]
                more = "; …" if len(told) > _MOST_VALUES else ""
                lines.append(f"ranks differ in {name}: {'; '.join(told[:_MOST_VALUES])}{more}")
        return lines


def minority(groups: Iterable[list[int]]) -> list[int]:
    """The ranks outside the group that holds more than half of them, if there is one."""
    *others, largest = sorted(groups, key=len) or [[]]
    rest = sorted(rank for group in others for rank in group)
    return rest if len(largest) > len(rest) else []
