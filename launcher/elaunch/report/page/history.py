"""A run's curves as arrays: its metrics, its phases, and the samples of its ranks."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from elaunch import entries, journal
from elaunch.journal import Line
from elaunch.report.page.chart import Values
from elaunch.report.page.story import Story

MOST_METRICS = 25
LOSS = "loss"
_BATCH = 500  # lines: enough for NumPy to pay, and few enough to spare the garbage collector
_LARGEST = 1e150  # so that sums and differences stay finite


@dataclass(frozen=True)
class Series:
    attempts: Values
    steps: Values
    values: Values  # NaN where it was not finite


@dataclass(frozen=True)
class Sample:
    """Each array is indexed by rank, with NaN where nothing is known."""

    time: float
    attempt: int
    readings: dict[str, Values]  # by the names of the fields of `entries.Sampled`


@dataclass
class History:
    metrics: dict[str, Series] = field(default_factory=dict)
    other_metrics: set[str] = field(default_factory=set)  # the names of those left out
    commits: Values = field(default_factory=lambda: np.empty((0, 2)))  # time and step
    phases: dict[int, list[tuple[float, str]]] = field(default_factory=lambda: defaultdict(list))
    samples: list[Sample] = field(default_factory=list)


def read(folder: Path, story: Story) -> History:
    history = History()
    commits = [history.commits]
    parts: dict[str, list[Values]] = {LOSS: []}
    lines = itertools.chain.from_iterable(journal.read_history(folder, it) for it in story.segments)
    while batch := list(itertools.islice(lines, _BATCH)):
        measured = [line.entry for line in batch if type(line.entry) is entries.Measured]
        times = [line.time for line in batch if type(line.entry) is entries.Measured]
        if len(measured) < len(batch):
            for line in batch:
                _note(history, line)
        if not measured:
            continue
        places = np.array([[it.attempt for it in measured], [it.step for it in measured]], float)
        commits.append(np.column_stack([times, places[1]]))
        given = [it.metrics for it in measured]
        for name in dict.fromkeys(itertools.chain.from_iterable(given)):
            if name in parts or len(parts) < MOST_METRICS:
                parts.setdefault(name, []).append(_rows(name, given, places))
            else:
                history.other_metrics.add(name)
    history.commits = np.concatenate(commits)
    history.metrics = {name: Series(*np.hstack(rows)) for name, rows in parts.items() if rows}
    return history


def _rows(name: str, given: list[dict[str, float | None]], places: Values) -> Values:
    values = np.array([metrics.get(name, np.inf) for metrics in given], float)
    return np.vstack([places, values.clip(-_LARGEST, _LARGEST)])[:, values != np.inf]


def _note(history: History, line: Line) -> None:
    entry = line.entry
    if type(entry) is entries.Phased:
        history.phases[entry.attempt].append((line.time, entry.phase))
    elif type(entry) is entries.Sampled:
        names = ("step_seconds", "waiting", "memory")
        readings = {name: np.array(getattr(entry, name), float) for name in names}
        history.samples.append(Sample(line.time, entry.attempt, readings))
