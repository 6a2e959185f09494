"""The run's saved state, in memory and in storage: what there is, and when to save again.

A snapshot counts once every node holds it. A restart takes the newest step of either tier.
"""

import collections
import math
import statistics

from elaunch import cadence, entries, events
from elaunch.entries import Stint
from elaunch.supervisor.policy.attempt import Attempt
from elaunch.supervisor.policy.outbox import Outbox
from elaunch.supervisor.policy.rules import Rules
from elaunch.text import format_duration

_COSTS_KEPT = 5
_STEADY = 1.3  # a period stands until it is off by this factor: a change can void a snapshot
_PACE_WINDOW = 1.0
_WRITE_COSTS = 0.1  # what a second of writing in the background is taken to cost training


class Tiers:
    def __init__(self, rules: Rules, out: Outbox) -> None:
        self.stored_step = 0
        self.save_due: float | None = None  # it outlasts attempts, as their steps do
        self.save_seconds = 0.0  # until the last checkpoint was stored
        self.period = 0  # of snapshots, in steps
        self._rules, self._out = rules, out
        self._held: dict[int, tuple[int, ...]] = {}  # by node
        self._holders = collections.Counter[int]()  # by step
        self._short: set[int] = set()  # the nodes that have no room for snapshots
        self._costs: collections.deque[float] = collections.deque(maxlen=_COSTS_KEPT)
        self._save_cost = 0.0
        self._began: float | None = None
        self._failures = self._cold_restarts = 0
        # Of the attempt:
        self._settled = 0
        self._mark: Stint | None = None
        self._step_seconds: float | None = None

    def snapshot_step(self, attempt: Attempt) -> int | None:
        """The newest that all of the attempt's nodes hold, unless a checkpoint is newer still."""
        step = self._newest_shared(attempt)
        return step if step and step >= self.stored_step else None

    def good_step(self, attempt: Attempt) -> int:
        return self.snapshot_step(attempt) or self.stored_step

    def begin(self, attempt: Attempt, now: float) -> int | None:
        """Returns the snapshot that the attempt is to start from."""
        for node in self._held.keys() - attempt.hosts.keys():
            self.forget(node)
        step = self.snapshot_step(attempt)
        for node in self._held:
            self._note_held(node, () if step is None else (step,))
        if self._began is None:
            self._began = now
        else:
            self._failures += 1
            self._cold_restarts += step is None
            self.save_due = None if step is None else self.save_due
        self._settled, self._mark = step or 0, None
        if not self._short and self._rules.checkpoints.snapshot_memory != 0:
            self.period = self.period or 1  # until its cost is known
        attempt.agreement.period = self.period
        return step

    def forget(self, node: int) -> None:
        self._note_held(node, ())
        del self._held[node]
        self._short.discard(node)

    # Snapshots

    def budgeted(self, budgeted: events.Budgeted, attempt: Attempt, now: float) -> None:
        self._short.discard(budgeted.node)
        if budgeted.mode != "memory":
            self._short.add(budgeted.node)
        host = attempt.hosts.get(budgeted.node, "")
        self._out.add(entries.Snapshotting(host, budgeted.mode, budgeted.reason))
        self._announce(attempt, now)

    def shelved(self, shelved: events.Shelved, attempt: Attempt, now: float) -> None:
        self._note_held(shelved.node, shelved.steps)
        if shelved.cost is not None:
            self._costs.append(shelved.cost)
        before, self._settled = self._settled, self._newest_shared(attempt)
        if self._settled not in (0, before) and attempt.uncleared is None:
            self._out.send_to_all(attempt, events.Settle(attempt.number, self._settled))
            self._announce(attempt, now)

    def paced(self, attempt: Attempt, now: float) -> None:
        """The attempt's stint has grown."""
        stint, mark = attempt.stint, self._mark
        if stint is None or stint.steps < 2:
            return
        steps, seconds = stint.steps - 1, stint.rest
        if mark:
            steps, seconds = stint.steps - mark.steps, stint.rest - mark.rest
        if steps > 0 and (seconds >= _PACE_WINDOW or mark is None):
            self._step_seconds = max(seconds / steps, 1e-6)
            self._mark = stint if seconds >= _PACE_WINDOW else None
            self._announce(attempt, now)

    def _announce(self, attempt: Attempt, now: float) -> None:
        if self._short or self._rules.checkpoints.snapshot_memory == 0:
            period = 0
        elif self._costs and self._step_seconds:
            cost = statistics.median_low(self._costs)
            interval = cadence.snapshot_interval(cost, self._age(now), self._failures)
            period = math.ceil(interval / self._step_seconds)
        else:
            period = 1
        if not self.period / _STEADY <= period <= self.period * _STEADY:
            self.period = attempt.agreement.period = period
            if attempt.uncleared is None:
                self._out.send_to_all(attempt, attempt.agreement.hold())

    def _newest_shared(self, attempt: Attempt) -> int:
        steps = self._held.get(next(iter(attempt.hosts)), ())
        return max((s for s in steps if self._holders[s] >= len(attempt.hosts)), default=0)

    def _note_held(self, node: int, steps: tuple[int, ...]) -> None:
        self._holders -= collections.Counter(self._held.get(node, ()))
        self._holders.update(steps)
        self._held[node] = steps

    # Checkpoints

    def stored(self, stored: entries.Stored, now: float) -> bool:
        """Whether the run had never stored that step."""
        self._out.add(stored)
        if stored.seconds > self._rules.timeouts.shutdown >= self.save_seconds:
            text = (
                f"a save took {format_duration(stored.seconds)}, longer than timeouts.shutdown: "
                "a preemption would cut it short"
            )
            self._out.add(entries.Notice(text, warning=True))
        self.save_seconds = self._save_cost = stored.seconds
        if stored.stall is not None:
            self._save_cost = stored.stall + _WRITE_COSTS * stored.seconds
        self.schedule_save(now)
        before, self.stored_step = self.stored_step, max(self.stored_step, stored.step)
        return stored.step > before

    def schedule_save(self, now: float) -> None:
        settings, self.save_due = self._rules.checkpoints, None
        if settings.every_steps is None:  # otherwise the ranks count for themselves
            # A failure that a snapshot made good is no reason to store more often.
            interval = cadence.auto_interval(self._save_cost, self._age(now), self._cold_restarts)
            self.save_due = now + (settings.every_seconds or interval)

    def _age(self, now: float) -> float:
        return 0.0 if self._began is None else now - self._began
