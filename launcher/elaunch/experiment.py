"""Telling one experiment from another.

An experiment is a set of facts, each a key and a value as text: the script and its arguments, or
the recipe and its settings. A recipe setting that one side lacks counts as the default in the
recipe's schema, so a setting that is added later does not keep older runs from resuming.
"""

from dataclasses import dataclass
from typing import TypeAlias

Facts: TypeAlias = dict[str, str]

_UNSET = "unset"  # no value reads so, since a string is in quotes


@dataclass(frozen=True)
class Difference:
    key: str
    theirs: str
    ours: str


def differences(theirs: Facts, ours: Facts, defaults: Facts) -> list[Difference]:
    found = []
    for key in theirs | ours:
        absent = defaults.get(key, _UNSET)
        if theirs.get(key, absent) != ours.get(key, absent):
            found.append(Difference(key, theirs.get(key, absent), ours.get(key, absent)))
    return found
