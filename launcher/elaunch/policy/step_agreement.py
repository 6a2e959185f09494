"""Agreeing on a step: the nodes are held, the highest step is read, and the next one is ordered."""

import math
from dataclasses import dataclass, field

from elaunch.protocol.commands import Hold, StepOrder
from elaunch.protocol.events import Action, HoldReport, covers


@dataclass
class StepAgreement:
    """What its methods return goes to every node."""

    attempt: int
    nodes: frozenset[int]
    period: int = 0  # of snapshots. Agreed too, since a `state_dict` may hold a collective.
    orders: list[frozenset[Action]] = field(default_factory=list)  # one for each round so far
    pause_at: float = math.inf
    _actions: set[Action] = field(default_factory=set)
    _waiting: set[int] = field(default_factory=set)
    _step: int = 0

    @property
    def holding(self) -> bool:
        return bool(self._waiting)

    def ask(self, action: Action, orders_read: int | None = None) -> Hold | None:
        """An order that the asker has yet to read may do already."""
        unread = [] if orders_read is None else self.orders[orders_read:]
        if any(covers(order, action) for order in unread):
            return None
        self._actions.add(action)
        return self.hold()

    def hold(self) -> Hold | None:
        if self.holding:
            return None
        self._waiting, self._step = set(self.nodes), 0
        return Hold(self.attempt, len(self.orders))

    def excuse(self, node: int) -> StepOrder | None:
        """It has no ranks any more, and is gone."""
        self.nodes -= {node}
        return self.hear(HoldReport(node, self.attempt, len(self.orders), 0))

    def hear(self, held: HoldReport) -> StepOrder | None:
        if not self.holding or held.round != len(self.orders):
            return None
        self._waiting.discard(held.node)
        self._step = max(self._step, held.step)
        if self.holding:
            return None
        self.orders.append(frozenset(self._actions))
        if Action.PAUSE in self._actions:
            self.pause_at = min(self.pause_at, self._step + 1)
        self._actions.clear()
        return StepOrder(self.attempt, self._step + 1, self.orders[-1], self.period)
