"""Where a run's wall time went, from its journal. Rank 0's steps stand for all."""

import dataclasses
from dataclasses import dataclass, field

from elaunch.journal.jsonl import JournalRecord
from elaunch.protocol import entries
from elaunch.protocol.entries import AttemptTimes

PLANNED = ("leak", "preempted", "resize")


@dataclass
class Seconds:
    kept: float = 0.0  # steps whose work stands
    start_up: float = 0.0  # from a launch to its loop, and what its first step took extra
    detection: float = 0.0  # from the step that failed until the attempt was ended
    restart: float = 0.0  # from there to the next loop, and what its first step took extra
    redone: float = 0.0  # steps that were lost, and those that failed
    saving: float = 0.0  # training waited for a snapshot or a checkpoint
    other: float = 0.0  # after the loop, and shutting down

    @property
    def total(self) -> float:
        return sum(dataclasses.astuple(self))

    @property
    def share(self) -> float:
        return self.kept / self.total if self.total else 0.0


@dataclass
class _Attempt:
    started: float
    attempt_times: AttemptTimes | None = None
    lasted: float | None = None
    failed: bool = False


@dataclass
class _Launch:
    began: float
    latest: float
    attempts: dict[int, _Attempt] = field(default_factory=dict)


class GoodputLedger:
    """The time between two launches is nobody's."""

    def __init__(self) -> None:
        self._launches: list[_Launch] = []

    def apply(self, line: JournalRecord) -> None:
        entry = line.entry
        if isinstance(entry, entries.Launched):
            self._launches.append(_Launch(line.time, line.time))
        if not self._launches:
            return
        launch = self._launches[-1]
        launch.latest = max(launch.latest, line.time)
        if isinstance(entry, entries.AttemptStarted):
            launch.attempts[entry.attempt] = _Attempt(line.time)
        elif attempt := launch.attempts.get(getattr(entry, "attempt", -1)):
            match entry:
                case entries.AttemptTimed():
                    attempt.attempt_times, attempt.lasted = entry.attempt_times, entry.seconds
                case entries.Progress() if attempt.lasted is None:
                    attempt.attempt_times = entry.attempt_times
                case entries.Incident():
                    attempt.failed = entry.kind not in PLANNED

    def seconds(self, kept_step: int | None) -> Seconds | None:
        """`kept_step` is where the run would go on from, or None while its newest work stands.

        None if no loop has run: the steps of a script without the API cannot be counted.
        """
        parts = self.by_attempt(kept_step)
        if not parts:
            return None
        seconds = Seconds(
            *map(sum, zip(*(vars(it).values() for it in parts.values()), strict=True))
        )
        for launch in self._launches:
            if not any(attempt.attempt_times for attempt in launch.attempts.values()):
                seconds.start_up += launch.latest - launch.began
        wall = sum(launch.latest - launch.began for launch in self._launches)
        seconds.other = max(0.0, wall - seconds.total)
        return seconds

    def by_attempt(self, kept_step: int | None) -> dict[int, Seconds]:
        """For each attempt that reached its loop, its time and the time since the last that did."""
        stints = [
            a.attempt_times
            for each in self._launches
            for a in each.attempts.values()
            if a.attempt_times
        ]
        later_steps = sum(max(0, attempt_times.steps - 1) for attempt_times in stints)
        usual = (
            sum(attempt_times.rest for attempt_times in stints) / later_steps
            if later_steps
            else None
        )
        kept = dict(zip(map(id, stints), _kept_steps(stints, kept_step), strict=True))
        parts: dict[int, Seconds] = {}
        for launch in self._launches:
            ended = None
            for number, attempt in launch.attempts.items():
                if attempt_times := attempt.attempt_times:
                    seconds = parts.setdefault(number, Seconds())
                    lead = _add(seconds, attempt, attempt_times, kept[id(attempt_times)], usual)
                    if ended is None:
                        seconds.start_up += attempt.started - launch.began + lead
                    else:
                        seconds.restart += attempt.started - ended + lead
                    ended = attempt.started + (attempt.lasted or 0.0)
        return parts


def _kept_steps(stints: list[AttemptTimes], limit: int | None) -> list[int]:
    """Each attempt undoes the steps of earlier ones that lie past its own start."""
    counts = []
    for attempt_times in reversed(stints):
        first = attempt_times.step - attempt_times.steps
        limit = attempt_times.step if limit is None else limit
        counts.append(max(0, min(attempt_times.step, limit) - first))
        limit = min(limit, first)
    return counts[::-1]


def _add(
    seconds: Seconds, attempt: _Attempt, attempt_times: AttemptTimes, kept: int, usual: float | None
) -> float:
    """Returns how long the attempt took to get going."""
    step = (
        attempt_times.rest / (attempt_times.steps - 1)
        if attempt_times.steps > 1
        else usual or attempt_times.first
    )
    warm_up = max(0.0, attempt_times.first - step)
    stepping = attempt_times.first - warm_up + attempt_times.rest
    seconds.kept += stepping * kept / max(attempt_times.steps, 1)
    seconds.redone += stepping * (attempt_times.steps - kept) / max(attempt_times.steps, 1)
    seconds.saving += attempt_times.saving
    if attempt.failed and attempt.lasted is not None:
        idle = max(
            0.0,
            attempt.lasted
            - attempt_times.before
            - attempt_times.first
            - attempt_times.rest
            - attempt_times.saving,
        )
        seconds.redone += min(idle, step)
        seconds.detection += idle - min(idle, step)
    return attempt_times.before + warm_up
