"""How much of their time a node's ranks spend waiting in collectives."""

from elaunch.status_page import Counts

# A window lasts until every rank has had this many of both, so that it spans several steps.
_LOOKS, _COLLECTIVES, _OPTIMIZER_STEPS = 80, 5, 3


class Pace:
    def __init__(self) -> None:
        self._opened: dict[int, Counts] = {}

    def shares(self, counts: dict[int, Counts]) -> dict[int, float] | None:
        """By rank, each time that a window closes."""
        if counts.keys() != self._opened.keys():
            self._opened = counts
        if not counts or not all(_spans(self._opened[rank], now) for rank, now in counts.items()):
            return None
        opened, self._opened = self._opened, counts
        return {
            rank: (now.waits - opened[rank].waits) / (now.looks - opened[rank].looks)
            for rank, now in counts.items()
        }


def _spans(then: Counts, now: Counts) -> bool:
    steps = now.optimizer_steps - then.optimizer_steps
    return (
        now.looks - then.looks >= _LOOKS
        and now.collectives - then.collectives >= _COLLECTIVES
        and (steps >= _OPTIMIZER_STEPS or not now.optimizer_steps)
    )
