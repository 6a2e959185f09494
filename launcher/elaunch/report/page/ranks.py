"""Step time, waiting and memory: over time for all ranks together, and rank by rank."""

import numpy as np

from elaunch.journal.status import Status
from elaunch.protocol.text import format_ranks
from elaunch.report.page import chart
from elaunch.report.page.chart import Axis, PlotArea
from elaunch.report.page.history import Sample, elapsed
from elaunch.report.page.markup import (
    Content,
    Html,
    join,
    legend,
    long_table,
    note,
    table,
    tag,
    text,
)
from elaunch.report.page.outliers import GAUGES, Comparison, RankComparisons, RankMeasure, quantiles

_COLUMNS, _FEW_RANKS, _MOST_BARS, _MOST_DOTS, _SHOWN_FINDINGS, _MOST_FINDINGS = (
    300,
    16,
    1024,
    64,
    8,
    60,
)


def render(status: Status, samples: list[Sample], ranks: RankComparisons) -> Html:
    if not ranks.comparisons:
        return note("The journal has no sample of the ranks.")
    keys = [
        ("stroke.train", "the median rank"),
        ("middle", "the middle 80% of ranks"),
        ("spread", "all ranks"),
    ]
    if any(comparison.outliers for comparison in ranks.comparisons):
        keys.append(("stall", "a rank that stands out"))
    compared = {comparison.gauge: comparison for comparison in ranks.comparisons}
    charts = [
        (_over_time(status, samples, gauge), _by_rank(compared[gauge], ranks))
        for gauge in GAUGES
        if gauge in compared
    ]
    sizes = {attempt.world_size for attempt in status.attempts.values()}
    resized = (
        f"The world size has changed. The views by rank cover the time at {ranks.world_size:,}."
    )
    return join(
        _findings(ranks),
        tag("div.charts", charts),
        legend(keys),
        _each_rank(ranks) if ranks.world_size <= _FEW_RANKS else None,
        note(resized) if len(sizes) > 1 else None,
    )


def findings(ranks: RankComparisons) -> list[tuple[Html, str]]:
    """Describe the outliers. Ranks are grouped by host, with each gauge's worst first."""
    found = []
    for comparison in ranks.comparisons:
        by_host: dict[str, list[int]] = {}
        for rank in comparison.outliers:
            by_host.setdefault(ranks.hosts.get(rank, "an unknown host"), []).append(rank)
        for place, (host, theirs) in enumerate(by_host.items()):
            who = join(text(format_ranks(theirs), 80), " on ", text(host, 80))
            found.append((place, who, comparison.finding(theirs[0])))
    return [(who, what) for _, who, what in sorted(found, key=lambda it: it[0])]


def _findings(ranks: RankComparisons) -> Content:
    found = findings(ranks)
    if not found:
        return note("No rank stands out from the others.") if ranks.world_size > 1 else None
    cut = f"These are the worst {_MOST_FINDINGS} of {len(found):,}."
    rows = long_table(["Stands out", "How.fill"], found[:_MOST_FINDINGS], _SHOWN_FINDINGS)
    return rows, note(cut) if len(found) > _MOST_FINDINGS else None


def _over_time(status: Status, samples: list[Sample], gauge: RankMeasure) -> Html:
    known = [it for it in samples if not np.isnan(it.readings[gauge.name]).all()]
    matrix = np.full((len(known), max(len(it.readings[gauge.name]) for it in known)), np.nan)
    for row, sample in zip(matrix, known, strict=True):
        row[: len(sample.readings[gauge.name])] = sample.readings[gauge.name]
    axis, times = chart.time_axis(status.seconds), elapsed(status, [it.time for it in known])
    least, low, median, high, most = (
        chart.envelope(axis, times, values, _COLUMNS)
        for values in quantiles(matrix, [0, 0.1, 0.5, 0.9, 1])
    )
    plane = PlotArea(axis, _scale(gauge, most.highs.max(), float(np.median(median.means))))
    shapes = (
        plane.band("spread", median.xs, least.lows, most.highs),
        plane.band("middle", median.xs, low.means, high.means),
        plane.line("train.dot" if len(median.xs) == 1 else "train", median.xs, median.means),
    )
    about = "over time, on a log scale" if plane.y.log else "over time"
    return _figure(gauge.title, about, plane.draw("short", f"{gauge.title} over time", shapes))


def _scale(gauge: RankMeasure, high: float, usual: float) -> Axis:
    if gauge.name == "step_seconds" and 0 < 10 * usual < high:
        return chart.log_axis(usual / 3, high, gauge.label)
    if gauge.name == "memory" and high > 2048:  # so that the ticks are round in GiB
        ticks = chart.value_axis(0, high / 1024).ticks
        return Axis(0, high * 1.06, tuple((it * 1024, gauge.label(it * 1024)) for it, _ in ticks))
    return chart.value_axis(0, max(high, 0.05) if gauge.name == "waiting" else high, gauge.label)


def _by_rank(comparison: Comparison, ranks: RankComparisons) -> Html:
    gauge, values = comparison.gauge, comparison.values
    ticks = [tick for tick in chart.count_axis(0, len(values) - 1).ticks if tick[0] < len(values)]
    axis = Axis(-0.5, len(values) - 0.5, tuple(ticks))
    plane = PlotArea(axis, _scale(gauge, float(np.nanmax(values)), comparison.usual))
    known = np.flatnonzero(~np.isnan(values))

    def place(rank: int) -> tuple[Html, str, str]:
        host = text(ranks.hosts.get(rank, "an unknown host"), 80)
        tip = tag("title", f"rank {rank} on ", host, f": {gauge.label(values[rank])}")
        return tip, axis.percent(rank), chart.percent(1 - float(plane.y.share(values[rank])))

    shapes: Content = None
    marks = []
    if len(values) <= _FEW_RANKS:
        width = min(0.7 / len(values), 0.12)
        for rank in known.tolist():
            tip, _, y = place(rank)
            kind = "rect.stall" if rank in comparison.outliers else "rect.middle"
            left, height = float(axis.share(rank)) - width / 2, float(plane.y.share(values[rank]))
            sizes = {"width": chart.percent(width), "height": chart.percent(height)}
            marks.append(tag(kind, tip, x=chart.percent(left), y=y, **sizes))
    else:
        few = chart.envelope(axis, known, values[known], _MOST_BARS)
        strokes = zip(few.xs, few.lows, few.highs, strict=True)
        shapes = plane.lines("train.dots", [((x, x), (low, high)) for x, low, high in strokes])
        for rank in comparison.outliers[:_MOST_DOTS]:
            tip, x, y = place(rank)
            marks.append(tag("circle.stall", tip, cx=x, cy=y, r=4))
            if rank == comparison.outliers[0]:
                side, gap = ("before", -9) if rank > len(values) / 2 else ("after", 9)
                marks.append(tag(f"text.{side}", f"rank {rank}", x=x, y=y, dx=gap))
    drawing = plane.draw("short", f"{gauge.title} by rank", shapes, marks)
    return _figure(gauge.title, f"{gauge.summary} by rank", drawing)


def _figure(title: str, about: str, drawing: Html) -> Html:
    return tag("figure", tag("figcaption", tag("h3", title), tag("span.aside", about)), drawing)


def _each_rank(ranks: RankComparisons) -> Html:
    columns = [f"{it.gauge.title}, {it.gauge.summary}.number" for it in ranks.comparisons]
    rows = [
        [
            str(rank),
            text(ranks.hosts.get(rank, ""), 80),
            *(
                "" if np.isnan(it.values[rank]) else it.gauge.label(it.values[rank])
                for it in ranks.comparisons
            ),
        ]
        for rank in range(ranks.world_size)
    ]
    return table(["Rank.number", "Host.fill", *columns], rows)
