"""The run in time: its steps, its phases and its incidents, and a row for each attempt."""

from typing import NamedTuple

import numpy as np

from elaunch.journal.wording import incident_line
from elaunch.protocol.events import RESTORING, SAVING
from elaunch.protocol.text import format_duration
from elaunch.report.page import chart
from elaunch.report.page.chart import Axis, Plane
from elaunch.report.page.history import History
from elaunch.report.page.incidents import badge, link, tone_of
from elaunch.report.page.markup import (
    Content,
    Html,
    counted,
    join,
    legend,
    long_table,
    moment,
    note,
    tag,
    text,
)
from elaunch.report.page.story import AttemptSummary, Story

_COLUMNS, _MOST_MARKS, _SHOWN_ATTEMPTS, _MOST_ATTEMPTS = 500, 120, 12, 100
_LOST, _STALLED = "work that was lost", "standing still"
_KINDS = {
    "step": "train",
    "running": "train",
    "starting": "start",
    "setup": "start",
    "rendezvous": "meet",
    RESTORING: "restore",
    SAVING: "save",
    "finishing": "idle",
    "stopping": "idle",
    "outside the loop": "idle",
    _LOST: "lost",
    _STALLED: "stall",
}
_MEANINGS = {
    "train": "training",
    "own": "",
    "save": "checkpoint",
    "start": "starting",
    "meet": "rendezvous",
    "restore": "restore",
    "idle": "ending",
    "lost": _LOST,
    "stall": _STALLED,
}
_PIN = "M0 0l-4.5-8h9z"


class Span(NamedTuple):
    start: float
    end: float
    phase: str

    @property
    def kind(self) -> str:
        return _KINDS.get(self.phase, "own")


def render(story: Story, history: History, listed: set[int]) -> Html:
    if not story.attempts:
        return note("No attempt has started.")
    spans = {number: _spans(story, history, it) for number, it in story.attempts.items()}
    every = [span for each in spans.values() for span in each]
    axis = chart.time_axis(story.seconds)
    lane = _lane(every, axis, _COLUMNS)
    pins = _pins(story, axis, listed), _launches(story, axis)
    kinds, own = {span.kind for span in every}, {s.phase for s in every if s.kind == "own"}
    meanings = _MEANINGS | {"own": ", ".join(sorted(own))}
    keys = [(kind, text(meaning, 80)) for kind, meaning in meanings.items() if kind in kinds]
    gaps = "Dashed lines part the launches; the time between them is left out."
    return join(
        _steps(story, history, axis),
        Plane(axis, Axis(0, 1)).draw("lane", "Phases over time", None, (lane, pins)),
        legend([*keys, ("pin", "incident")] if listed else keys),
        note(gaps) if len(story.launches) > 1 else None,
        _attempts(story, spans, listed),
    )


def _spans(story: Story, history: History, attempt: AttemptSummary) -> list[Span]:
    """In the run's elapsed seconds."""
    phases = history.phases.get(attempt.number)
    if not phases:
        loop = attempt.attempt_times and (attempt.started + attempt.attempt_times.before, "step")
        phases = [loop or (attempt.started, "running")]
    end, tail = story.end_of(attempt), []
    if attempt.spent:
        stalled = end - attempt.spent.detection
        tail = [(stalled - attempt.spent.redone, _LOST), (stalled, _STALLED)]
    sound_until = tail[0][0] if tail else end
    changes = [(attempt.started, "starting"), *(it for it in phases if it[0] < sound_until), *tail]
    times = np.clip([*(time for time, _ in changes), end], attempt.started, end)
    edges = story.elapsed(np.maximum.accumulate(times)).tolist()
    spans = (Span(edges[at], edges[at + 1], phase) for at, (_, phase) in enumerate(changes))
    return [span for span in spans if span.end > span.start]


def _lane(spans: list[Span], axis: Axis, columns: int) -> Content:
    """Each span, or if they are too many to see, each kind's share of each column."""
    if len(spans) <= columns:
        return [
            chart.block(
                span.kind,
                float(axis.share(span.start)),
                float(axis.share(span.end)),
                tip=(text(span.phase, 60), f": {format_duration(span.end - span.start)}"),
            )
            for span in spans
        ]
    plane, edges = Plane(axis, Axis(0, 1)), np.linspace(axis.low, axis.high, columns + 1)
    bands, floor = [], np.zeros(columns)
    for kind in _MEANINGS:
        if len(times := np.array([span[:2] for span in spans if span.kind == kind])):
            sums = np.cumsum(times[:, 1] - times[:, 0])
            totals = np.column_stack([np.r_[0, sums[:-1]], sums]).ravel()
            top = floor + np.diff(np.interp(edges, times.ravel(), totals)) / np.diff(edges)
            bands.append(plane.band(kind, edges.repeat(2)[1:-1], floor.repeat(2), top.repeat(2)))
            floor = top
    return chart.stretched(bands)


def _pins(story: Story, axis: Axis, listed: set[int]) -> Content:
    setbacks = story.setbacks()
    times = story.elapsed([story.end_of(attempt) for attempt, _ in setbacks])
    columns = axis.columns(times, _MOST_MARKS) if len(times) > _MOST_MARKS else range(len(times))
    together: dict[int, list[int]] = {}
    for place, column in enumerate(columns):
        together.setdefault(column, []).append(place)
    pins = []
    for places in together.values():
        _, incident = setbacks[places[-1]]
        more = f", and {len(places) - 1} before it" if len(places) > 1 else ""
        tip = text(incident_line(incident), 200), more
        pin = chart.mark(tone_of(incident), axis.percent(times[places[-1]]), "-2", _PIN, tip)
        pins.append(link(incident, pin) if incident.attempt in listed else pin)
    return pins


def _launches(story: Story, axis: Axis) -> Content:
    times = story.elapsed([launch.began for launch in story.launches[1:][-_MOST_MARKS:]])
    return [tag("line.launch", x1=(x := axis.percent(it)), x2=x, y2="100%") for it in times]


def _steps(story: Story, history: History, axis: Axis) -> Html | None:
    known = []
    for attempt in story.attempts.values():
        if attempt_times := attempt.attempt_times:
            end = story.end_of(attempt)
            stalled = end - (attempt.spent.detection if attempt.spent else 0)
            loop = attempt.started + attempt_times.before, attempt_times.step - attempt_times.steps
            known += [loop, (stalled, attempt_times.step), (end, attempt_times.step)]
    if not known:
        return None
    points = np.concatenate([history.commits, known])
    points = points[np.argsort(points[:, 0], kind="stable")]
    times, steps = story.elapsed(points[:, 0]), points[:, 1]
    if len(times) > 4 * _COLUMNS:
        few = chart.envelope(axis, times, steps, 2 * _COLUMNS)
        times, steps = few.xs, few.means
    plane = Plane(Axis(axis.low, axis.high), chart.count_axis(steps.min(), steps.max()))
    shapes = (
        plane.band("wash", times, np.zeros(len(times)), steps),
        plane.line("train", times, steps),
    )
    drawing = plane.draw("steps", "Steps over time", shapes, _launches(story, axis))
    return join(
        note("The step that the run had reached, and below it the phase of most ranks"), drawing
    )


def _attempts(story: Story, spans: dict[int, list[Span]], listed: set[int]) -> Html:
    latest = list(story.attempts.values())[::-1][:_MOST_ATTEMPTS]
    longest = max(story.end_of(attempt) - attempt.started for attempt in latest) or 1
    rows = []
    for attempt in latest:
        start = float(story.elapsed(attempt.started))
        steps = attempt.attempt_times and f"{attempt.first_step:,} → {attempt.attempt_times.step:,}"
        rows.append(
            [
                str(attempt.number),
                moment(attempt.started),
                f"{attempt.world_size:,}",
                steps or "",
                format_duration(story.end_of(attempt) - attempt.started),
                tag("svg.bar", _lane(spans[attempt.number], Axis(start, start + longest), 30)),
                _ending(story, attempt, listed),
            ]
        )
    columns = ["Attempt.number", "Started.wide", "Ranks.number", "Steps.number", "Lasted.number"]
    cut = f"These are the latest {len(rows)} of {counted(len(story.attempts), 'attempt')}."
    return join(
        long_table([*columns, "Phases.fill.wide", "Ended with"], rows, _SHOWN_ATTEMPTS),
        note(cut) if len(rows) < len(story.attempts) else None,
    )


def _ending(story: Story, attempt: AttemptSummary, listed: set[int]) -> Content:
    if incident := attempt.incident:
        return link(incident, badge(incident)) if attempt.number in listed else badge(incident)
    if attempt.number != story.status.attempt or attempt.launch != len(story.launches) - 1:
        return "its launch"
    return "still running" if story.status.is_alive else story.status.state
