"""Watches an attempt that is making progress for leaks, stragglers and non-finite metrics."""

import collections
import math
import statistics

from elaunch.policy.attempt import Attempt
from elaunch.policy.diagnosis.diagnosis import Diagnosis
from elaunch.policy.diagnosis.leaks import LeakDetector
from elaunch.protocol import events
from elaunch.protocol.events import Stage, WaitReport
from elaunch.protocol.text import format_size

_STRAGGLER_GAP = 0.3  # a share of the time; about four times the sampling error of one window
_REACTION_TIME = 3.0  # to measure the memory and to agree on a step
_FIRST_CHECK_PAUSE, _MAX_CHECK_PAUSE = 1.0, 600.0


class StragglerDetector:
    """Finds ranks that wait in collectives much less than the others, and so hold them up."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._waiting: dict[int, float] = {}  # by rank
        self._lagged_before: list[int] = []
        self._reported: set[int] = set()

    def on_wait_report(self, report: WaitReport) -> str | None:
        """Returns a warning the first time that a rank lags in two windows in a row."""
        self._waiting |= report.waiting
        if len(self._waiting) < max(2, self._attempt.world_size):
            return None
        waiting, self._waiting = self._waiting, {}
        usual = statistics.median_high(waiting.values())
        lagging = [rank for rank, share in waiting.items() if usual - share >= _STRAGGLER_GAP]
        slow, self._lagged_before = (
            sorted(set(lagging) & set(self._lagged_before) - self._reported),
            lagging,
        )
        if not slow:
            return None
        self._reported.update(slow)
        own = max(waiting[rank] for rank in slow)
        return (
            f"straggler: {self._attempt.describe_ranks(slow)} kept the others waiting. They spend "
            f"{usual:.0%} of their time in collectives, against its {own:.0%}"
        )


class AttemptHealth:
    def __init__(self, attempt: Attempt) -> None:
        self.stragglers = StragglerDetector(attempt)
        self._attempt = attempt
        self._leaks: dict[int, LeakDetector] = collections.defaultdict(LeakDetector)  # by node
        self._heartbeats: dict[int, events.Heartbeat] = {}  # at each node's last memory report
        self._warned: set[str] = set()
        self._were_finite: set[str] = set()
        self._check_pause, self._next_check = _FIRST_CHECK_PAUSE, 0.0

    def on_memory_report(
        self, report: events.MemoryReport, clock: float, time_to_stop: float
    ) -> tuple[str | None, Diagnosis | None]:
        """Returns any warning, and a diagnosis if it is time to restart because of a leak."""
        attempt, host = self._attempt, self._attempt.hosts[report.node]
        heartbeat = attempt.workers.heartbeats.get(report.node)
        statuses = [status for status, _ in heartbeat.groups] if heartbeat else []
        if not heartbeat or not any(status.stepping for status in statuses):
            return None, None
        before, self._heartbeats[report.node] = self._heartbeats.get(report.node), heartbeat
        progressed = before is None or _progressed(before, heartbeat)
        forecast = self._leaks[report.node].add(report, clock, progressed)
        if forecast is None:
            over = f"the ranks on {host} use {format_size(report.used)}, more than memory.limit"
            return self._once("over", over) if report.headroom < 0 else None, None
        commits = attempt.workers.metrics.step > 0
        in_loop = any(status.stage is Stage.LOOP for status in statuses)
        is_urgent = commits and in_loop and forecast.seconds <= 2 * time_to_stop + _REACTION_TIME
        warning = self._once("leak", forecast.warning(host, commits)) if forecast.credible else None
        return warning, forecast.diagnosis(host) if is_urgent else None

    def needs_finite_check(self, metrics: dict[str, float], now: float) -> bool:
        """While a metric is non-finite, the state is checked at growing intervals."""
        self._were_finite |= {name for name, value in metrics.items() if math.isfinite(value)}
        turned = any(
            math.isnan(value) or (math.isinf(value) and name in self._were_finite)
            for name, value in metrics.items()
        )
        if not turned or now < self._next_check:
            return False
        self._next_check = now + self._check_pause
        self._check_pause = min(2 * self._check_pause, _MAX_CHECK_PAUSE)
        return True

    def _once(self, subject: str, text: str) -> str | None:
        fresh = subject not in self._warned
        self._warned.add(subject)
        return text if fresh else None


def _progressed(before: events.Heartbeat, now: events.Heartbeat) -> bool:
    """Whether the ranks finished a step, or made calls while none was compiling."""
    if {at.step for at, _ in before.groups} != {at.step for at, _ in now.groups}:
        return True
    return now.activity > before.activity and not any(at.compiling for at, _ in now.groups)
