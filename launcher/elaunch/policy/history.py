"""An attempt's curves, for the journal: its metrics, its phases, and how each rank fares."""

import collections
import math

from elaunch.policy.attempt import Attempt
from elaunch.protocol import entries, events, intervals

_PHASES_TOLD_AT_ONCE = 8  # those of starting up, however old the launch


class HistoryRecorder:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._phase, self._phased, self._phases = "", 0.0, 0
        self._sampled: float | None = None
        self._memory: dict[int, int] = {}  # these four by rank
        self._waiting: dict[int, float] = {}
        self._work: dict[int, events.StepCount] = {}
        self._work_told: dict[int, events.StepCount] = {}

    def measured(self, message: events.MetricsReport) -> list[entries.StepMetrics]:
        by_step: dict[int, dict[str, float | None]] = collections.defaultdict(dict)
        for name, value in message.metrics.items():
            step = message.taken_at.get(name, message.step)
            by_step[step][name] = value if math.isfinite(value) else None
        return [
            entries.StepMetrics(self._attempt.number, *each) for each in sorted(by_step.items())
        ]

    def phased(self, progress: entries.Progress, now: float) -> list[entries.PhaseChanged]:
        """The phase that most ranks are in, if it is news."""
        ranks = collections.Counter[str]()
        for group in progress.groups:
            ranks[group.phase] += len(group.ranks)
        phase = max(ranks, key=ranks.__getitem__, default=self._phase)
        too_soon = now - self._phased < intervals.history_gap(now)
        if phase == self._phase or (too_soon and self._phases >= _PHASES_TOLD_AT_ONCE):
            return []
        self._phase, self._phased, self._phases = phase, now, self._phases + 1
        return [entries.PhaseChanged(progress.attempt, progress.step, phase)]

    def hear(self, event: events.MemoryReport | events.WaitReport) -> None:
        if isinstance(event, events.WaitReport):
            self._waiting |= event.waiting
            return
        self._memory |= event.by_rank
        self._work |= event.work
        for rank, work in event.work.items():
            self._work_told.setdefault(rank, work)

    def sampled(self, now: float, ending: bool = False) -> list[entries.RankSamples]:
        """A sample, if one is due. An attempt that ends without any gets one."""
        since = self._attempt.started if self._sampled is None else self._sampled
        due = self._sampled is None if ending else now - since >= intervals.sample_gap(now)
        if not (due and self._memory):
            return []
        self._sampled, ranks = now, range(self._attempt.world_size)
        memory = [self._memory[rank] >> 20 if rank in self._memory else None for rank in ranks]
        waiting = [round(self._waiting[r], 2) if r in self._waiting else None for r in ranks]
        seconds = [self._step_seconds(rank) for rank in ranks]
        return [entries.RankSamples(self._attempt.number, memory, seconds, waiting)]

    def _step_seconds(self, rank: int) -> float | None:
        """On average, since it was last told."""
        then, latest = self._work_told.get(rank), self._work.get(rank)
        if not (then and latest) or latest.steps == then.steps:
            return None
        self._work_told[rank] = latest
        seconds = (latest.seconds - then.seconds) / (latest.steps - then.steps)
        return float(f"{seconds:.3g}") if seconds > 0 else None
