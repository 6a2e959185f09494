"""An attempt that is making progress, and may still be ill: its memory, its pace and its loss."""

import collections
import math
import statistics

from elaunch.policy.attempt import Attempt
from elaunch.policy.diagnosis.leaks import LeakDetector
from elaunch.protocol import events
from elaunch.protocol.events import Stage, WaitReport
from elaunch.protocol.text import format_size

_GAP = 0.3  # in shares of the time; about four times the error of one window's sampling


class StragglerDetector:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._waiting: dict[int, float] = {}  # by rank
        self._before: list[int] = []
        self._named: set[int] = set()

    def hear(self, paced: WaitReport) -> str | None:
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


_REACTION = 3.0  # for weighing and for agreeing on a step
_FIRST_CHECK_PAUSE, _LONGEST_CHECK_PAUSE = 1.0, 600.0


class AttemptHealth:
    def __init__(self, attempt: Attempt) -> None:
        self.stragglers = StragglerDetector(attempt)
        self._attempt = attempt
        self._leaks: dict[int, LeakDetector] = collections.defaultdict(LeakDetector)  # by node
        self._when_weighed: dict[int, events.Heartbeat] = {}  # each node's report at that time
        self._warned: set[str] = set()
        self._were_finite: set[str] = set()
        self._check_pause, self._next_check = _FIRST_CHECK_PAUSE, 0.0

    def weigh(self, weighed: events.MemoryReport, clock: float, time_to_stop: float) -> str | None:
        """Returns a warning, and sets the attempt's `leak` once it is time to restart."""
        attempt, host = self._attempt, self._attempt.hosts[weighed.node]
        report = attempt.observed.get(weighed.node)
        positions = [position for position, _ in report.groups] if report else []
        if not report or not any(position.stepping for position in positions):
            return None
        before, self._when_weighed[weighed.node] = self._when_weighed.get(weighed.node), report
        went_on = before is None or _went_on(before, report)
        forecast = self._leaks[weighed.node].add(weighed, clock, went_on)
        if forecast is None:
            over = f"the ranks on {host} use {format_size(weighed.used)}, more than memory.limit"
            return self._once("over", over) if weighed.headroom < 0 else None
        commits = attempt.measured.step > 0
        in_loop = any(position.stage is Stage.LOOP for position in positions)
        if commits and in_loop and forecast.seconds <= 2 * time_to_stop + _REACTION:
            attempt.leak = attempt.leak or forecast.case(host)
        return self._once("leak", forecast.warning(host, commits)) if forecast.credible else None

    def wants_check(self, metrics: dict[str, float], now: float) -> bool:
        """A metric that turns non-finite is a reason to look at the state, at growing intervals."""
        self._were_finite |= {name for name, value in metrics.items() if math.isfinite(value)}
        turned = any(
            math.isnan(value) or (math.isinf(value) and name in self._were_finite)
            for name, value in metrics.items()
        )
        if not turned or now < self._next_check:
            return False
        self._next_check = now + self._check_pause
        self._check_pause = min(2 * self._check_pause, _LONGEST_CHECK_PAUSE)
        return True

    def _once(self, subject: str, text: str) -> str | None:
        fresh = subject not in self._warned
        self._warned.add(subject)
        return text if fresh else None


def _went_on(before: events.Heartbeat, now: events.Heartbeat) -> bool:
    """By a step, or by calls that are not the compiler's."""
    if {at.step for at, _ in before.groups} != {at.step for at, _ in now.groups}:
        return True
    return now.activity > before.activity and not any(at.compiling for at, _ in now.groups)
