"""Describes what ranks are waiting in. The text stays short, however many ranks there are."""

from collections.abc import Collection

from elaunch.policy.diagnosis import wait_graph
from elaunch.protocol.diagnostics import Collective
from elaunch.protocol.text import format_ranks, shorten

_MAX_LINES, _MAX_LIST, _MAX_SHAPES = 4, 60, 60
_TOWARDS = {"send": "to", "recv": "from"}


def listed(ranks: Collection[int]) -> str:
    text = format_ranks(ranks)
    if len(text) <= _MAX_LIST:
        return text
    return f"{text[:_MAX_LIST].rpartition(',')[0]}, … ({len(ranks)} in all)"


def are(ranks: Collection[int]) -> str:
    return f"{listed(ranks)} {'is' if len(ranks) == 1 else 'are'}"


def named(wait: Collective) -> str:
    number = f" #{wait.number}" if wait.number else ""
    shapes = f" of {shorten(wait.shapes, _MAX_SHAPES)}" if wait.shapes else ""
    tag = f" (tag {wait.tag})" if wait.tag else ""
    return f"{wait.name}{number}{shapes}{_whom(wait)}{tag}"


def chain(waits: wait_graph.Waits, culprits: list[int], world_size: int) -> list[str]:
    """Returns a line for each operation that ranks wait in, the nearest to the culprits first."""
    hops = wait_graph.distances(waits, culprits, world_size)
    waiters = sorted(waits.keys() - set(culprits), key=lambda r: (hops.get(r, world_size), r))
    whom = " for it" if len(culprits) == 1 else " for them"
    lines: dict[str, list[int]] = {}
    rest = []
    for rank in waiters:
        text = f"waiting{whom if hops.get(rank) == 1 else ''} in {named(waits[rank])}"
        if text in lines or len(lines) < _MAX_LINES:
            lines.setdefault(text, []).append(rank)
        else:
            rest.append(rank)
    if rest:
        lines["waiting too"] = rest
    return [f"{are(ranks)} {text}" for text, ranks in lines.items()]


def _whom(wait: Collective) -> str:
    if wait.members is None:
        return " from any rank" if wait.any_source and wait.name == "recv" else ""
    ranks = wait.ranks(0)
    if len(ranks) > _MAX_LIST and isinstance(ranks, range):  # Listing them for each rank is slow.
        text = f"ranks {ranks[0]}, {ranks[1]}, …, {ranks[-1]}"
    else:
        text = listed(ranks)
    if wait.p2p and not wait.any_source:
        return f" {_TOWARDS.get(wait.name, 'with')} {text}"
    return f" among {text}"
