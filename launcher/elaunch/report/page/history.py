"""A run's curves as arrays: its metrics, its phases, and the samples of its ranks."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from elaunch.journal import jsonl
from elaunch.journal.jsonl import JournalRecord
from elaunch.journal.status import Status
from elaunch.protocol import entries
from elaunch.report.page.chart import Values

MOST_METRICS = 25
LOSS = "loss"
_BATCH = 2000  # commits: a million are too many to keep as objects
_LARGEST = 1e150  # so that sums and differences stay finite

_Metrics: TypeAlias = dict[str, float | None]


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
    readings: dict[str, Values]  # by the names of the fields of `entries.RankSamples`


@dataclass
class History:
    metrics: dict[str, Series] = field(default_factory=dict)
    other_metrics: set[str] = field(default_factory=set)  # the names of those left out
    commits: Values = field(default_factory=lambda: np.empty((0, 2)))  # time and step
    phases: dict[int, list[tuple[float, str]]] = field(default_factory=lambda: defaultdict(list))
    samples: list[Sample] = field(default_factory=list)


def read(folder: Path, status: Status) -> History:
    history = History()
    commits = [history.commits]
    parts: dict[str, list[Values]] = {LOSS: []}
    segments = [launch.segment for launch in status.launches if launch.segment is not None]
    lines = itertools.chain.from_iterable(jsonl.read_history(folder, it) for it in segments)
    for places, given in _batches(lines, history):
        commits.append(places[:, [0, 2]])
        for name in dict.fromkeys(itertools.chain.from_iterable(given)):
            if name in parts or len(parts) < MOST_METRICS:
                parts.setdefault(name, []).append(_rows(name, given, places))
            else:
                history.other_metrics.add(name)
    history.commits = np.concatenate(commits)
    history.metrics = {name: Series(*np.hstack(rows)) for name, rows in parts.items() if rows}
    return history


def elapsed(status: Status, times: ArrayLike) -> Values:
    """Convert timestamps to the run's elapsed seconds, without the time between launches."""
    edges = np.array([(it.began, it.ended) for it in status.launches] or [(0, 0)])
    ends = np.cumsum(edges[:, 1] - edges[:, 0])
    totals = np.column_stack([np.r_[0, ends[:-1]], ends]).ravel()
    # A later launch may be on a host whose clock is behind.
    in_order = np.maximum.accumulate(edges.ravel())
    return np.asarray(np.interp(np.asarray(times, dtype=float), in_order, totals))


def _batches(
    lines: Iterable[JournalRecord], history: History
) -> Iterator[tuple[Values, list[_Metrics]]]:
    """Rows of time, attempt and step, and their metrics. The other entries go into `history`."""
    places: list[float] = []
    given: list[_Metrics] = []
    for line in lines:
        entry = line.entry
        if type(entry) is not entries.StepMetrics:
            _note(history, line)
            continue
        places += line.time, entry.attempt, entry.step
        given.append(entry.metrics)
        if len(given) == _BATCH:
            yield np.array(places, float).reshape(-1, 3), given
            places, given = [], []
    yield np.array(places, float).reshape(-1, 3), given


def _rows(name: str, given: list[_Metrics], places: Values) -> Values:
    values = np.array([metrics.get(name, np.inf) for metrics in given], float)
    return np.vstack([places[:, 1:].T, values.clip(-_LARGEST, _LARGEST)])[:, values != np.inf]


def _note(history: History, line: JournalRecord) -> None:
    entry = line.entry
    if type(entry) is entries.PhaseChanged:
        history.phases[entry.attempt].append((line.time, entry.phase))
    elif type(entry) is entries.RankSamples:
        names = ("step_seconds", "waiting", "memory")
        readings = {name: np.array(getattr(entry, name), float) for name in names}
        history.samples.append(Sample(line.time, entry.attempt, readings))
