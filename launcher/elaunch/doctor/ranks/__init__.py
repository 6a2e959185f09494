"""The scripts that the doctor launches, and the line that each rank prints as its answer."""

import re
from collections.abc import Iterable

WORLD_SIZE = 2
LENGTH = 1 << 18  # of the vector, which each rank fills with its rank plus one
EXPECTED = [(rank, "3") for rank in range(WORLD_SIZE)]

_ANSWER = re.compile(r"rank (\d+) has (\S+): (.*)")


def answer(rank: int, values: Iterable[float], how: str) -> None:
    """Print the answer. `values` are the smallest and the largest element of the sum."""
    print(f"rank {rank} has {'..'.join(f'{each:.9g}' for each in sorted({*values}))}: {how}")


def answers_in(lines: Iterable[str]) -> list[tuple[int, str, str]]:
    found = filter(None, map(_ANSWER.search, lines))
    return sorted((int(match[1]), match[2], match[3]) for match in found)
