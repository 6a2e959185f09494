"""Each rank's usual step time, waiting and memory, and the ranks that stand out."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from elaunch.journal.status import Status
from elaunch.report.page.chart import Values
from elaunch.report.page.history import Sample

_DEVIATIONS = 6  # median absolute deviations


@dataclass(frozen=True)
class RankMeasure:
    name: str  # of the field of `entries.RankSamples`
    title: str
    summary: str  # the statistic that summarizes a rank's samples
    quantile: float
    label: Callable[[float], str]
    sign: int  # the direction in which a difference is bad
    least: tuple[float, float]  # the smallest notable difference: relative, and absolute
    finding: str


def _seconds(value: float) -> str:
    return f"{value * 1000:.3g} ms" if 0 < value < 0.9995 else f"{value:.3g} s"


def _mebibytes(value: float) -> str:
    return f"{value:.0f} MiB" if value < 1000 else f"{value / 1024:.3g} GiB"


GAUGES = (
    RankMeasure(
        *("step_seconds", "Step time", "median", 0.5, _seconds, 1, (0.15, 0.001)),
        finding="steps take {value}, against {usual} for most ranks",
    ),
    # Ranks that step together take equally long, so the slow one is the one that does not wait.
    RankMeasure(
        *("waiting", "Waiting in collectives", "median", 0.5, "{:.0%}".format, -1, (0.5, 0.1)),
        finding="the others wait for it: {value} of its time is in collectives, against {usual}",
    ),
    RankMeasure(
        *("memory", "Memory", "peak", 1.0, _mebibytes, 1, (0.25, 256)),
        finding="memory peaked at {value}, against {usual} for most ranks",
    ),
)


@dataclass(frozen=True)
class Comparison:
    gauge: RankMeasure
    values: Values  # by rank
    usual: float
    outliers: list[int]  # the worst first

    def finding(self, rank: int) -> str:
        label = self.gauge.label
        return self.gauge.finding.format(value=label(self.values[rank]), usual=label(self.usual))


@dataclass(frozen=True)
class RankComparisons:
    world_size: int
    hosts: dict[int, str]
    comparisons: list[Comparison]


def compare(status: Status, samples: list[Sample]) -> RankComparisons:
    """Compare the last sample's ranks, each over the samples in which it had the same host."""
    latest = status.attempts.get(samples[-1].attempt) if samples else None
    if not latest:
        return RankComparisons(0, {}, [])
    ranks = range(latest.world_size)
    unmoved = {
        attempt.number: attempt.hosts == latest.hosts
        or np.array([attempt.hosts.get(rank) == latest.hosts.get(rank) for rank in ranks])
        for attempt in status.attempts.values()
        if attempt.world_size == latest.world_size
    }
    comparisons = []
    for gauge in GAUGES:
        rows = [
            np.where(unmoved[sample.attempt], sample.readings[gauge.name], np.nan)
            for sample in samples
            if sample.attempt in unmoved and len(sample.readings[gauge.name]) == len(ranks)
        ]
        if rows and not np.isnan(matrix := np.array(rows)).all():
            comparisons.append(_compared(gauge, quantiles(matrix.T, [gauge.quantile])[0]))
    return RankComparisons(latest.world_size, latest.hosts, comparisons)


def quantiles(rows: Values, shares: list[float]) -> Values:
    """For each share, that quantile of each row's known values. `np.nanquantile` is far slower."""
    ordered, each = np.sort(rows, axis=1), np.arange(len(rows))  # NaN comes last
    places = np.outer(shares, np.maximum(0, (~np.isnan(rows)).sum(axis=1) - 1))
    below, above = (ordered[each, it(places).astype(int)] for it in (np.floor, np.ceil))
    return np.asarray(below + (above - below) * (places % 1))


def _compared(gauge: RankMeasure, values: Values) -> Comparison:
    badness = gauge.sign * values
    known = np.sort(badness[~np.isnan(badness)])
    middle = known[(len(known) - 1) // 2]  # of two ranks, the better one sets the standard
    scatter = np.sort(np.abs(known - middle))[(len(known) - 1) // 2]
    share, floor = gauge.least
    outliers = np.flatnonzero(
        badness - middle > max(_DEVIATIONS * scatter, share * abs(middle), floor)
    )
    worst_first = outliers[np.argsort(-badness[outliers], kind="stable")]
    return Comparison(gauge, values, abs(float(middle)), worst_first.tolist())
