"""Agreeing on the step at which all ranks save or stop, with no collective."""

import time
from typing import Protocol

from elaunch.checkpoint.group import Group
from elaunch.protocol import intervals
from elaunch.protocol.commands import StepOrder
from elaunch.protocol.events import Action, ActionRequest, covers
from elaunch.system.channel import Channel
from elaunch.system.status_page import StatusPage

_NOTHING: frozenset[Action] = frozenset()


class Coordinator(Protocol):
    period: int  # of snapshots, as of the last call of `due`; 0 for none

    def ask(self, action: Action, step: int) -> None:
        """Have all ranks act at one step after `step`, which this rank has finished."""

    def due(self, step: int) -> frozenset[Action]:
        """What to do now that `step` steps are finished. Every rank gets the same answer."""

    def saved(self, seconds: float) -> None: ...


class AgentCoordinator:
    """The supervisor holds the ranks, reads their steps, and orders the highest plus one.

    A rank shows its step and then looks for a hold; the agent sets the hold and then reads the
    step. So a rank that missed the hold was seen at its latest step, and meets it at the next.
    """

    def __init__(self, page: StatusPage, channel: Channel[StepOrder], period: int) -> None:
        self.period = period
        self._page = page
        self._channel = channel
        self._read = 0
        self._waiting: list[StepOrder] = []

    def ask(self, action: Action, step: int) -> None:
        if not self._ordered(action):
            self._channel.send(ActionRequest(action, self._read))
        # Waiting for the answer makes the step predictable when all ranks ask at once.
        self.wait_for(action)

    def wait_for(self, action: Action) -> None:
        while not self._ordered(action):
            self._receive()

    def due(self, step: int) -> frozenset[Action]:
        while self._read < self._page.holds:
            self._receive()
        if not self._waiting:
            return _NOTHING
        reached = [order for order in self._waiting if order.step <= step]
        self.period = reached[-1].period if reached else self.period
        self._waiting = [order for order in self._waiting if order.step > step]
        return _NOTHING.union(*(order.actions for order in reached))

    def saved(self, seconds: float) -> None:
        pass  # the supervisor keeps the cadence

    def _ordered(self, action: Action) -> bool:
        return any(covers(order.actions, action) for order in self._waiting)

    def _receive(self) -> None:
        self._waiting.append(self._channel.receive())
        self._read += 1


class KVStoreCoordinator:
    """With no agent: the first rank to claim a step on the board decides what happens there."""

    _PLAIN = b"-"

    def __init__(self, group: Group, timed: bool) -> None:
        self.period = 0
        self._kv_store = group.kv_store if group.size > 1 else None
        self._claims: dict[int, bytes] = {}
        self._timed = timed and group.leads
        self._started = time.monotonic()
        self._next_save = self._started + intervals.SHORTEST

    def ask(self, action: Action, step: int) -> None:
        wanted = action.value.encode()
        step += 1
        while self._claim(step, wanted) != wanted:
            step += 1

    def due(self, step: int) -> frozenset[Action]:
        if self._timed and time.monotonic() >= self._next_save:
            self._next_save = float("inf")
            self.ask(Action.SAVE, step - 1)
        decided = self._claim(step, self._PLAIN)
        self._claims.pop(step, None)
        return _NOTHING if decided == self._PLAIN else frozenset({Action(decided.decode())})

    def saved(self, seconds: float) -> None:
        now = time.monotonic()
        self._next_save = now + intervals.auto_interval(seconds, now - self._started, 0)

    def _claim(self, step: int, value: bytes) -> bytes:
        if self._kv_store:
            return self._kv_store.claim(f"at/{step}/", value)
        return self._claims.setdefault(step, value)
