"""How often to save: what a save costs, weighed against the work that failures undo."""

import math

SHORTEST = 10.0
LONGEST = 1800.0
_ASSUMED_LIFE = 3600.0  # the time between failures, until the run has a record of its own

_OPENING_SHARE, _LARGEST_SHARE = 0.02, 0.2  # of the time, for snapshots
_SHORTEST_FOR_SNAPSHOTS = 0.1  # each also costs the agent a few milliseconds
_AMONG_NODES, _FOR_EACH_NODE = 0.5, 0.005  # the supervisor hears of each, and answers
_LEAST_RECORD = 10.0  # so that one early failure is not taken for the rule


def auto_interval(cost: float, running_for: float, failures: int) -> float:
    """Between stored checkpoints."""
    life = (_ASSUMED_LIFE + running_for) / (1 + failures)
    return min(max(_young(cost, life), SHORTEST), max(LONGEST, 10 * cost))


def snapshot_interval(cost: float, running_for: float, failures: int, nodes: int = 1) -> float:
    """It starts at 2% of the time. Quiet hours lengthen it; frequent failures shorten it."""
    quiet = 1 + running_for / _ASSUMED_LIFE / (1 + failures)
    interval = cost / _OPENING_SHARE * math.sqrt(quiet)
    if failures:
        interval = min(interval, _young(cost, max(running_for, _LEAST_RECORD) / failures))
    shortest = _SHORTEST_FOR_SNAPSHOTS if nodes == 1 else _AMONG_NODES + nodes * _FOR_EACH_NODE
    return max(interval, cost / _LARGEST_SHARE, shortest)


def passes(previous: int, step: int, period: int | None) -> bool:
    """Not `step % period`: a loop that commits only now and then might never land on that."""
    return bool(period and step // period > previous // period)


def _young(cost: float, life: float) -> float:
    """Young's interval, at which saving costs as much as the work that failures undo."""
    return math.sqrt(2 * cost * life)


def history_gap(age: float) -> float:
    """The least time between two points of a curve, in a launch this old."""
    return min(age / 5000, 30.0)


def sample_gap(age: float) -> float:
    """The time between two samples of every rank."""
    return min(max(2.0, age / 100), 900.0)
