"""Makes the journal entries behind an attempt's charts: metrics, phases and per-rank samples."""

import collections
import math

from elaunch.policy.attempt import Attempt
from elaunch.protocol import entries, events, intervals

_UNTHROTTLED_PHASES = 8  # An attempt's start-up phases are recorded even in an old launch.


class HistoryRecorder:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._phase, self._phase_since, self._phase_count = "", 0.0, 0
        self._sampled_at: float | None = None
        # By rank:
        self._memory: dict[int, int] = {}
        self._waiting: dict[int, float] = {}
        self._work: dict[int, events.StepCount] = {}
        self._sampled_work: dict[int, events.StepCount] = {}

    def metric_entries(self, message: events.MetricsReport) -> list[entries.StepMetrics]:
        by_step: dict[int, dict[str, float | None]] = collections.defaultdict(dict)
        for name, value in message.metrics.items():
            step = message.taken_at.get(name, message.step)
            by_step[step][name] = value if math.isfinite(value) else None
        return [
            entries.StepMetrics(self._attempt.number, *each) for each in sorted(by_step.items())
        ]

    def phase_entries(self, progress: entries.Progress, now: float) -> list[entries.PhaseChanged]:
        """Returns the phase that most ranks are in, if it has changed."""
        ranks = collections.Counter[str]()
        for group in progress.groups:
            ranks[group.phase] += len(group.ranks)
        phase = max(ranks, key=ranks.__getitem__, default=self._phase)
        too_soon = now - self._phase_since < intervals.history_gap(now)
        if phase == self._phase or (too_soon and self._phase_count >= _UNTHROTTLED_PHASES):
            return []
        self._phase, self._phase_since, self._phase_count = phase, now, self._phase_count + 1
        return [entries.PhaseChanged(progress.attempt, progress.step, phase)]

    def record(self, event: events.MemoryReport | events.WaitReport) -> None:
        if isinstance(event, events.WaitReport):
            self._waiting |= event.waiting
            return
        self._memory |= event.by_rank
        self._work |= event.work
        for rank, work in event.work.items():
            self._sampled_work.setdefault(rank, work)

    def sample_entries(self, now: float, ending: bool = False) -> list[entries.RankSamples]:
        """Returns a sample if one is due, or if the attempt is ending without any."""
        since = self._attempt.started if self._sampled_at is None else self._sampled_at
        due = self._sampled_at is None if ending else now - since >= intervals.sample_gap(now)
        if not (due and self._memory):
            return []
        self._sampled_at, ranks = now, range(self._attempt.world_size)
        memory = [self._memory[rank] >> 20 if rank in self._memory else None for rank in ranks]
        waiting = [round(self._waiting[r], 2) if r in self._waiting else None for r in ranks]
        seconds = [self._step_seconds(rank) for rank in ranks]
        return [entries.RankSamples(self._attempt.number, memory, seconds, waiting)]

    def _step_seconds(self, rank: int) -> float | None:
        """Returns the rank's mean step time since its last sample."""
        then, latest = self._sampled_work.get(rank), self._work.get(rank)
        if not (then and latest) or latest.steps == then.steps:
            return None
        self._sampled_work[rank] = latest
        seconds = (latest.seconds - then.seconds) / (latest.steps - then.steps)
        return float(f"{seconds:.3g}") if seconds > 0 else None
