"""How often to store a checkpoint when the user has not said."""

import math

SHORTEST = 10.0
LONGEST = 1800.0
_ASSUMED_LIFE = 3600.0  # the time between failures, until the run has a record of its own


def auto_interval(cost: float, running_for: float, failures: int) -> float:
    """Young's interval, at which saving costs as much as the work that failures undo."""
    life = (_ASSUMED_LIFE + running_for) / (1 + failures)
    return min(max(math.sqrt(2 * cost * life), SHORTEST), max(LONGEST, 10 * cost))
