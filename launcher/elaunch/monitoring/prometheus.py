"""The run in Prometheus's text format. The number of series does not grow with ranks or steps."""

import collections
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, get_args

from elaunch.journal.status import Status
from elaunch.monitoring.live_status import LiveStatus
from elaunch.protocol.entries import EndState, RankSamples
from elaunch.protocol.events import IncidentKind
from elaunch.protocol.text import printable

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_STATES = ("starting", "running", *get_args(EndState))
_MIB = 1 << 20


class _Family(NamedTuple):
    name: str
    meaning: str
    values: Mapping[str, float]  # by the labels, as they are written


def exposition(live_status: LiveStatus, healthy: bool, now: float) -> str:
    families = [
        *_of_run(live_status.status),
        _single("healthy", "1 while /health answers 200.", healthy),
        _single(
            "seconds_since_progress",
            "Since a step last ended, or else since the launch.",
            max(0.0, now - live_status.progressed),
        ),
        *_of_goodput(live_status.status),
        *_of_checkpoint(live_status, now),
        _labelled(
            "metric",
            "The last value that job.commit was given; NaN if it was not finite.",
            "name",
            {
                name: math.nan if value is None else value
                for name, value in live_status.metrics.items()
            },
        ),
        *(_of_ranks(live_status.sample) if live_status.sample else ()),
    ]
    return "".join(_text(family) for family in families if family.values)


def _of_run(status: Status) -> Iterator[_Family]:
    if launch := status.launch:
        labels = _labels({"name": launch.name, "run_id": launch.run_id})
        yield _Family("run_info", "The run's name and id.", {labels: 1})
    states = {state: state == status.state for state in _STATES}
    yield _labelled("state", "1 for the state that the run is in.", "state", states)
    yield _single("suspected", "1 while the attempt stands still.", status.suspicion is not None)
    yield _single("step", "Finished steps. A rollback lowers it.", status.step)
    total = status.progress.total if status.progress else None
    yield _single("target_step", "The step at which the loop ends.", total)
    yield _single("good_step", "The step of the newest checkpoint.", status.good_step)
    yield _single("attempt", "The number of the present attempt, from 0.", status.attempt)
    yield _single("world_size", "Ranks in the present attempt.", status.world_size)
    # Each kind is there from the start, or increase() would miss its first incident.
    kinds = collections.Counter(dict.fromkeys(get_args(IncidentKind), 0))
    kinds.update(incident.kind for _, incident in status.incidents)
    yield _labelled("incidents_total", "Incidents, in all of the run's launches.", "kind", kinds)


def _of_goodput(status: Status) -> Iterator[_Family]:
    if seconds := status.goodput():
        yield _single("goodput_ratio", "The share of the time whose work stands.", seconds.share)
        meaning = "The run's time by its use. A rollback moves some from kept to redone."
        yield _labelled("spent_seconds", meaning, "use", vars(seconds))


def _of_checkpoint(live_status: LiveStatus, now: float) -> Iterator[_Family]:
    if live_status.stored and live_status.stored[1].step == live_status.status.good_step:
        when, stored = live_status.stored
        yield _single("checkpoint_age_seconds", "Of the newest checkpoint.", max(0.0, now - when))
        yield _single("checkpoint_size_bytes", "Of the newest checkpoint.", stored.size)
        yield _single("checkpoint_write_seconds", "How long it took to store.", stored.seconds)


def _of_ranks(sample: RankSamples) -> Iterator[_Family]:
    memory = [None if size is None else size * _MIB for size in sample.memory]
    yield _spread("rank_memory_bytes", "A rank's memory on the host, with its children.", memory)
    yield _spread("rank_step_seconds", "A rank's average step.", sample.step_seconds)
    yield _spread(
        "rank_waiting_ratio", "The share of a rank's time in collectives.", sample.waiting
    )


def _spread(name: str, meaning: str, by_rank: Sequence[float | None]) -> _Family:
    known = [value for value in by_rank if value is not None]
    if not known:
        return _Family(name, meaning, {})
    spread = {"min": min(known), "median": statistics.median(known), "max": max(known)}
    return _labelled(name, meaning, "stat", spread)


def _single(name: str, meaning: str, value: float | None) -> _Family:
    return _Family(name, meaning, {} if value is None else {"": value})


def _labelled(name: str, meaning: str, label: str, values: Mapping[str, float]) -> _Family:
    return _Family(name, meaning, {_labels({label: key}): value for key, value in values.items()})


def _labels(labels: Mapping[str, str]) -> str:
    return "{" + ",".join(f'{key}="{_escaped(text)}"' for key, text in labels.items()) + "}"


def _escaped(text: str) -> str:
    return printable(text).replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")


def _text(family: _Family) -> str:
    name = f"elaunch_{family.name}"
    kind = "counter" if name.endswith("_total") else "gauge"
    lines = [f"# HELP {name} {family.meaning}", f"# TYPE {name} {kind}"]
    for labels, value in family.values.items():
        lines.append(f"{name}{labels} {'NaN' if math.isnan(value) else float(value)}")
    return "\n".join(lines) + "\n"
