"""A run's Prometheus metrics. The number of series does not grow with ranks or steps."""

import collections
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from elaunch.journal.status import Status
from elaunch.protocol.entries import EndState, RankSamples
from elaunch.protocol.events import IncidentKind
from elaunch.protocol.text import printable

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_STATES = ("starting", "running", *get_args(EndState))
_MIB = 1 << 20


def exposition(status: Status, healthy: bool, now: float) -> str:
    return generate_latest(_StatusCollector(status, healthy, now)).decode()


@dataclass
class _StatusCollector(Collector):
    status: Status
    healthy: bool
    now: float

    def collect(self) -> list[Metric]:
        status = self.status
        metrics = {name: math.nan if it is None else it for name, it in status.metrics.items()}
        families = [
            *_run_metrics(status),
            _gauge("healthy", "1 while /health answers 200.", self.healthy),
            _gauge(
                "seconds_since_progress",
                "Time since the last step ended, or since the launch if none has.",
                max(0.0, self.now - status.progressed),
            ),
            *_goodput_metrics(status),
            *_checkpoint_metrics(status, self.now),
            _labelled(
                "metric",
                "The last value that job.commit was given; NaN if it was not finite.",
                "name",
                metrics,
            ),
            *(_rank_metrics(status.rank_samples) if status.rank_samples else ()),
        ]
        return [family for family in families if family.samples]


def _run_metrics(status: Status) -> Iterator[Metric]:
    if launch := status.launch:
        info = GaugeMetricFamily(
            "elaunch_run_info", "The run's name and id.", labels=["name", "run_id"]
        )
        info.add_metric([printable(launch.name), printable(launch.run_id)], 1)
        yield info
    states = {state: state == status.state for state in _STATES}
    yield _labelled("state", "1 for the state that the run is in.", "state", states)
    yield _gauge("suspected", "1 while a hang is suspected.", status.suspicion is not None)
    yield _gauge("step", "Finished steps. A rollback lowers it.", status.step)
    total = status.progress.total if status.progress else None
    yield _gauge("target_step", "The step at which the loop ends.", total)
    yield _gauge("good_step", "The step of the newest checkpoint.", status.good_step)
    yield _gauge("attempt", "The number of the current attempt, from 0.", status.attempt)
    yield _gauge("world_size", "Ranks in the current attempt.", status.world_size)
    # Every kind starts at 0, or increase() would miss its first incident.
    kinds = collections.Counter(dict.fromkeys(get_args(IncidentKind), 0))
    kinds.update(incident.kind for _, incident in status.incidents)
    meaning = "Incidents, in all of the run's launches."
    yield _labelled("incidents_total", meaning, "kind", kinds, CounterMetricFamily)


def _goodput_metrics(status: Status) -> Iterator[Metric]:
    if goodput := status.goodput():
        meaning = "The share of the run's time spent on steps that were kept."
        yield _gauge("goodput_ratio", meaning, goodput.share)
        meaning = "The run's time by its use. A rollback moves some from kept to redone."
        yield _labelled("spent_seconds", meaning, "use", vars(goodput))


def _checkpoint_metrics(status: Status, now: float) -> Iterator[Metric]:
    if status.checkpoints and status.checkpoints[-1][1].step == status.good_step:
        when, stored = status.checkpoints[-1]
        yield _gauge("checkpoint_age_seconds", "Age of the newest checkpoint.", max(0, now - when))
        yield _gauge("checkpoint_size_bytes", "Size of the newest checkpoint.", stored.size)
        meaning = "Time taken to store the newest checkpoint."
        yield _gauge("checkpoint_write_seconds", meaning, stored.seconds)


def _rank_metrics(samples: RankSamples) -> Iterator[Metric]:
    memory = [None if size is None else size * _MIB for size in samples.memory]
    yield _spread("rank_memory_bytes", "A rank's host memory, with its child processes.", memory)
    yield _spread("rank_step_seconds", "A rank's average step time.", samples.step_seconds)
    meaning = "The share of a rank's time spent in collectives."
    yield _spread("rank_waiting_ratio", meaning, samples.waiting)


def _spread(name: str, meaning: str, by_rank: Sequence[float | None]) -> Metric:
    """The minimum, median and maximum over the ranks."""
    known = [value for value in by_rank if value is not None]
    if not known:
        return _gauge(name, meaning, None)
    spread = {"min": min(known), "median": statistics.median(known), "max": max(known)}
    return _labelled(name, meaning, "stat", spread)


def _gauge(name: str, meaning: str, value: float | None) -> Metric:
    """The family has no sample if `value` is None."""
    return GaugeMetricFamily(f"elaunch_{name}", meaning, value)


def _labelled(
    name: str,
    meaning: str,
    label: str,
    values: Mapping[str, float],
    kind: type[GaugeMetricFamily | CounterMetricFamily] = GaugeMetricFamily,
) -> Metric:
    family = kind(f"elaunch_{name}", meaning, labels=[label])
    # Two keys can print alike, and a series must not appear twice.
    for key, value in {printable(key): value for key, value in values.items()}.items():
        family.add_metric([key], value)
    return family
