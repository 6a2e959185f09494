"""The run's saved state, in memory and in storage: what there is, and when to save again.

A restart takes the newest step of either tier.
"""

import collections
import math
import statistics
from collections.abc import Collection

from elaunch.policy.attempt import Attempt
from elaunch.policy.outbox import Outbox
from elaunch.policy.saving.snapshot_index import IndexedSnapshot, SnapshotIndex
from elaunch.policy.saving.upload_coordinator import UploadCoordinator
from elaunch.policy.settings import PolicySettings
from elaunch.protocol import entries, events, intervals
from elaunch.protocol.entries import AttemptTimes
from elaunch.protocol.text import format_duration

_COSTS_KEPT = 5
_STEADY = 1.3  # a period stands until it is off by this factor: a change can void a snapshot
_PACE_WINDOW = 1.0
_WRITE_COSTS = 0.1  # what a second of writing in the background is taken to cost training


class SaveScheduler:
    def __init__(self, rules: PolicySettings, out: Outbox) -> None:
        self.stored_step = 0
        self.save_due: float | None = None  # it outlasts attempts, as their steps do
        self.save_seconds = 0.0  # until the last checkpoint was stored
        self.period = 0  # of snapshots, in steps
        self.store_is_failing = False
        self.uploads = UploadCoordinator(out)
        self._rules, self._out = rules, out
        self._snapshot_index = SnapshotIndex(out)
        self._short: set[int] = set()  # the nodes that have no room for snapshots
        self._mode_told: tuple[bool, str] | None = None
        self._costs: collections.deque[float] = collections.deque(maxlen=_COSTS_KEPT)
        self._save_cost = 0.0
        self._began: float | None = None
        self._failures = self._cold_restarts = 0
        # Of the attempt:
        self._short_now: set[int] = set()
        self._mark: AttemptTimes | None = None
        self._step_seconds: float | None = None

    def snapshot_step(self, nodes: Collection[int] | None = None) -> int | None:
        """The newest that can be put together, by these nodes, unless a checkpoint is newer."""
        found = self._snapshot_index.settled
        if found is None or found.step < self.stored_step or found.sources(nodes) is None:
            return None
        return found.step

    def newest_snapshot_of(self, attempt: Attempt) -> int:
        """The step of the newest good snapshot that it has taken itself, or 0."""
        found = self._snapshot_index.settled
        return found.step if found and found.attempt == attempt.number else 0

    def good_step(self) -> int:
        return self.snapshot_step() or self.stored_step

    def flush(self, now: float, again: bool = False) -> int | None:
        """Have the newest snapshot stored, and return its step if that is only begun now."""
        found = self._snapshot_index.settled
        if not found or (found.flushed and not again) or self.good_step() <= self.stored_step:
            return None
        found.flushed = True
        self.uploads.add(found, now)
        return found.step

    def begin_attempt(self, attempt: Attempt, now: float) -> IndexedSnapshot | None:
        """Returns the snapshot that the attempt is to start from."""
        found = self._snapshot_index.begin(attempt, self.snapshot_step(attempt.hosts) is not None)
        if self._began is None:
            self._began = now
        else:
            self._failures += 1
            self._cold_restarts += found is None
            self.save_due = self.save_due if found else None
        self._mark, self._short_now = None, self._short & attempt.hosts.keys()
        if self._takes_snapshots():
            self.period = self.period or 1  # until its cost is known
        else:
            self.period = 0
        attempt.agreement.period = self.period
        return found

    def remove_node(self, node: int) -> None:
        self._snapshot_index.forget(node, self.uploads.snapshots)
        self._short.discard(node)
        self.uploads.forget(node)

    # Snapshots

    def on_snapshot_budget(
        self, budgeted: events.SnapshotBudget, attempt: Attempt, now: float
    ) -> None:
        for short in (self._short, self._short_now):
            if budgeted.mode == "memory":
                short.discard(budgeted.node)
            else:
                short.add(budgeted.node)
        # Of many nodes, only one that changes things for all is news.
        told = bool(self._short_now), budgeted.mode
        if told != self._mode_told and told != (True, "memory"):
            self._mode_told, host = told, attempt.hosts[budgeted.node]
            self._out.add(entries.SnapshotModeChanged(host, budgeted.mode, budgeted.reason))
        self._announce(attempt, now)

    def on_snapshots_held(
        self, shelved: events.SnapshotsHeld, attempt: Attempt, now: float
    ) -> None:
        if shelved.cost is not None:
            self._costs.append(shelved.cost)
        news = self._snapshot_index.hear(shelved, attempt)
        if news.differ:
            self.save_due = now  # the ranks' own save names what differs
        for found in news.due:
            self.uploads.add(found, now)
        if news.settled:
            self._announce(attempt, now)

    def on_attempt_times(self, attempt: Attempt, now: float) -> None:
        """The attempt's stint has grown."""
        attempt_times, mark = attempt.attempt_times, self._mark
        if attempt_times is None or attempt_times.steps < 2:
            return
        steps, seconds = attempt_times.steps - 1, attempt_times.rest
        if mark:
            steps, seconds = attempt_times.steps - mark.steps, attempt_times.rest - mark.rest
        if steps > 0 and (seconds >= _PACE_WINDOW or mark is None):
            self._step_seconds = max(seconds / steps, 1e-6)
            self._mark = attempt_times if seconds >= _PACE_WINDOW else None
            self._announce(attempt, now)

    def _takes_snapshots(self) -> bool:
        return not self._short_now and self._rules.snapshot.memory != 0

    def _announce(self, attempt: Attempt, now: float) -> None:
        nodes = len(attempt.hosts)
        if not self._takes_snapshots():
            period = 0
        elif self._step_seconds and (self._costs or nodes > 1):
            cost = statistics.median_low(self._costs or [0.0])
            interval = intervals.snapshot_interval(cost, self._age(now), self._failures, nodes)
            period = math.ceil(interval / self._step_seconds)
        else:
            period = 1
        if not self.period / _STEADY <= period <= self.period * _STEADY:
            self.period = attempt.agreement.period = period
            if not attempt.is_ending:
                self._out.send_to_all(attempt, attempt.agreement.hold())

    # Checkpoints

    def on_checkpoint_stored(self, stored: entries.CheckpointStored, now: float) -> bool:
        """Whether the run had never stored that step."""
        self._out.add(stored)
        self.store_is_failing = False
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

    def on_save_failed(self, now: float) -> None:
        """The ranks report a store outage. They decide how long to tolerate it."""
        self.store_is_failing = True
        self.schedule_save(now)

    def schedule_save(self, now: float) -> None:
        settings, self.save_due = self._rules.checkpoint, None
        if settings.every.steps is None:  # otherwise the ranks count for themselves
            # A failure that a snapshot made good is no reason to store more often.
            interval = intervals.auto_interval(self._save_cost, self._age(now), self._cold_restarts)
            self.save_due = now + (settings.every.seconds or interval)

    def _age(self, now: float) -> float:
        return 0.0 if self._began is None else now - self._began
