"""A straggler is a rank that hardly waits in collectives while the others do."""

import statistics

from elaunch.events import Paced
from elaunch.supervisor.policy.attempt import Attempt

_GAP = 0.3  # in shares of the time; about four times the error of one window's sampling


class Stragglers:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._waiting: dict[int, float] = {}  # by rank
        self._before: list[int] = []
        self._named: set[int] = set()

    def hear(self, paced: Paced) -> str | None:
        """A warning, the first time that a rank lags in two windows running."""
        self._waiting |= paced.waiting
        if len(self._waiting) < max(2, self._attempt.world_size):
            return None
        waiting, self._waiting = self._waiting, {}
        usual = statistics.median_high(waiting.values())
        lagging = [rank for rank, share in waiting.items() if usual - share >= _GAP]
        slow, self._before = sorted(set(lagging) & set(self._before) - self._named), lagging
        if not slow:
            return None
        self._named.update(slow)
        own = max(waiting[rank] for rank in slow)
        return (
            f"straggler: {self._attempt.who(slow)} kept the others waiting. They spend "
            f"{usual:.0%} of their time in collectives, against its {own:.0%}"
        )
