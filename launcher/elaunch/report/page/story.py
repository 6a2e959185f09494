"""A run's launches, attempts and checkpoints, from the journal's events."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from elaunch.journal import jsonl
from elaunch.journal.goodput import Seconds
from elaunch.journal.jsonl import JournalRecord
from elaunch.journal.status import Status
from elaunch.protocol import entries
from elaunch.report.page.chart import Values


@dataclass
class AttemptSummary:
    number: int
    world_size: int
    launch: int  # its place in `Story.launches`
    started: float
    ended: float | None = None
    hosts: dict[int, str] = field(default_factory=dict)  # by rank
    resumed: entries.Resumed | None = None
    attempt_times: entries.AttemptTimes | None = None
    incident: entries.Incident | None = None
    spent: Seconds | None = None  # its part of the goodput's account

    @property
    def first_step(self) -> int | None:
        if self.attempt_times:
            return self.attempt_times.step - self.attempt_times.steps
        return self.resumed.step if self.resumed else None

    @property
    def culprit_hosts(self) -> list[str]:
        ranks = self.incident.ranks if self.incident else []
        return sorted({self.hosts[rank] for rank in ranks if rank in self.hosts})


@dataclass
class LaunchSummary:
    began: float
    ended: float


@dataclass
class Story:
    status: Status
    segments: list[int] = field(default_factory=list)
    launches: list[LaunchSummary] = field(default_factory=list)
    attempts: dict[int, AttemptSummary] = field(default_factory=dict)
    checkpoints: list[tuple[float, entries.CheckpointStored]] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return sum(launch.ended - launch.began for launch in self.launches)

    def setbacks(self) -> list[tuple[AttemptSummary, entries.Incident]]:
        return [(it, it.incident) for it in self.attempts.values() if it.incident]

    def end_of(self, attempt: AttemptSummary) -> float:
        return attempt.ended or self.launches[attempt.launch].ended

    def elapsed(self, times: ArrayLike) -> Values:
        """The seconds that the run had been running. The time between launches is left out."""
        edges = np.array([(it.began, it.ended) for it in self.launches] or [(0, 0)])
        ends = np.cumsum(edges[:, 1] - edges[:, 0])
        totals = np.column_stack([np.r_[0, ends[:-1]], ends]).ravel()
        # A later launch may be on a host whose clock is behind.
        in_order = np.maximum.accumulate(edges.ravel())
        return np.asarray(np.interp(np.asarray(times, dtype=float), in_order, totals))

    def kept_steps(self) -> dict[int, float]:
        """For each attempt, the last of its steps that nothing has undone since."""
        limit = np.inf if self.status.kept_step is None else self.status.kept_step
        limits = {}
        for attempt in reversed(self.attempts.values()):
            limits[attempt.number] = limit
            limit = limit if attempt.first_step is None else min(limit, attempt.first_step)
        return limits


def read(folder: Path, status: Status) -> Story:
    story, run_id = Story(status), None
    for segment in jsonl.segments(folder):
        for line in jsonl.read_events(folder, segment):
            if isinstance(line.entry, entries.Launched):
                if line.entry.run_id != run_id:
                    story, run_id = Story(status), line.entry.run_id
                story.segments.append(segment)
                story.launches.append(LaunchSummary(line.time, line.time))
            elif story.launches:
                _apply(story, line)
        if story.segments[-1:] == [segment] and (last := jsonl.last_progress(folder, segment)):
            _apply(story, last)
    for number, spent in status.ledger.by_attempt(status.kept_step).items():
        if number in story.attempts:
            story.attempts[number].spent = spent
    return story


def _apply(story: Story, line: JournalRecord) -> None:
    entry, launch = line.entry, story.launches[-1]
    launch.ended = max(launch.ended, line.time)
    if isinstance(entry, entries.AttemptStarted):
        place = len(story.launches) - 1
        story.attempts[entry.attempt] = AttemptSummary(
            entry.attempt, entry.world_size, place, line.time
        )
    elif isinstance(entry, entries.CheckpointStored):
        story.checkpoints.append((line.time, entry))
    elif attempt := story.attempts.get(getattr(entry, "attempt", -1)):
        match entry:
            case entries.RanksStarted():
                attempt.hosts |= dict.fromkeys(entry.pids, entry.host)
            case entries.Resumed():
                attempt.resumed = entry
            case entries.AttemptTimed():
                attempt.attempt_times, attempt.ended = (
                    entry.attempt_times,
                    attempt.started + entry.seconds,
                )
            case entries.Progress() if attempt.ended is None:
                attempt.attempt_times = entry.attempt_times
            case entries.Incident():
                attempt.incident, attempt.ended = entry, attempt.ended or line.time
