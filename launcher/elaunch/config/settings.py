"""Every setting, with its type, default and meaning, and the checks on its value.

Hydra reads these classes as a structured config. This module does not import it.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from elaunch import plan
from elaunch.errors import UsageError, did_you_mean
from elaunch.text import format_duration, parse_duration

T = TypeVar("T")
Duration = int | float | str

_MAX_WORKERS = 1024


def _setting(default: T, takes: str, meaning: str) -> T:
    return field(default=default, metadata={"takes": takes, "meaning": meaning})


def _duration(default: str, meaning: str) -> Duration:
    return _setting(default, "a duration, such as 90s, 10m or 2h", meaning)


@dataclass
class RunSettings:
    name: str | None = _setting(None, "a name", "Defaults to the recipe's or the script's name.")
    dir: str | None = _setting(
        None, "a folder", "Holds the journal, the config and the logs. Defaults to runs/<name>."
    )
    resume: str = _setting(
        "auto",
        "auto, always or never",
        "auto resumes the same experiment and refuses another. always resumes any. "
        "never sets the old run aside.",
    )


@dataclass
class WorkerSettings:
    per_node: int | str | None = _setting(
        None,
        f"a number from 1 to {_MAX_WORKERS}, or gpu",
        "Defaults to 1 for a script; for a recipe, to one per GPU, or 2 with none.",
    )


@dataclass
class RestartSettings:
    max: int | None = _setting(
        None,
        "a whole number, 0 or more",
        "Failures allowed. Defaults to 10 for a script that calls elaunch.init, else 0.",
    )
    reset_after: Duration = _duration(
        "1h", "An attempt that stores new steps for this long clears the count of failures."
    )


@dataclass
class TimeoutSettings:
    rendezvous: Duration = _duration("5m", "For all ranks to join, from the first arrival.")
    first_step: Duration = _duration("30m", "For an attempt's first step, compilation included.")
    step: Duration = _duration("10m", "For every later step.")
    checkpoint: Duration = _duration("30m", "For one save or restore.")
    shutdown: Duration = _duration("25s", "For the ranks to save and exit after SIGTERM.")
    collective: Duration = _duration(
        "1h", "The frameworks' own timeouts, a backstop. No deadline or phase may be longer."
    )


@dataclass
class CheckpointSettings:
    url: str | None = _setting(
        None, "a folder or an fsspec URL", "Defaults to <run.dir>/checkpoints."
    )
    every: int | str = _setting(
        "auto",
        "a number of steps, a duration such as 10m, or auto",
        "auto weighs the measured cost of a save against the rate of failures.",
    )
    keep: int = _setting(3, "a whole number, 1 or more", "How many of the newest to keep.")
    keep_every: int | None = _setting(
        None,
        "a number of steps",
        "Also keep the first checkpoint at or past each multiple of this.",
    )
    keep_best: str | None = _setting(
        None, "the name of a metric", "Also keep the checkpoint committed with its best value."
    )
    best_is: str = _setting("min", "min or max", "Which end of keep_best's metric is best.")
    max_outage: Duration = _duration("30m", "How long the store may fail before the run stops.")
    start_from: str | None = _setting(
        None,
        "a checkpoint, or a folder of them",
        "Only ever read, and used while checkpoint.url is empty.",
    )


@dataclass
class Settings:
    run: RunSettings = field(default_factory=RunSettings)
    workers: WorkerSettings = field(default_factory=WorkerSettings)
    restart: RestartSettings = field(default_factory=RestartSettings)
    timeouts: TimeoutSettings = field(default_factory=TimeoutSettings)
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)
    recipe: dict[str, Any] = field(default_factory=dict)


def fields() -> Iterator[tuple[str, dataclasses.Field[Any]]]:
    """Each setting by its dotted key."""
    for name, group in vars(Settings()).items():
        if dataclasses.is_dataclass(group):
            yield from ((f"{name}.{each.name}", each) for each in dataclasses.fields(group))


def invalid(key: str, value: object) -> UsageError:
    takes = dict(fields())[key].metadata["takes"]
    words = takes.replace(",", "").split() if " or " in takes else []
    hint = did_you_mean(value, [w for w in words if len(w) > 2]) if isinstance(value, str) else ""
    return UsageError(f"{key}={value} is not valid: it takes {takes}.{hint}")


def check(settings: Settings) -> None:
    """Refuse values that have the right type and no meaning."""
    for read in (resume_mode, workers_per_node, restarts, timeouts):
        read(settings)
    checkpoints(settings, "")


def timeouts(settings: Settings) -> plan.Timeouts:
    seconds = {k: _seconds(f"timeouts.{k}", v) for k, v in vars(settings.timeouts).items()}
    backstop = seconds["collective"]
    for name, value in seconds.items():
        if value <= backstop:
            continue
        if getattr(settings.timeouts, name) != getattr(TimeoutSettings, name):
            raise UsageError(
                f"timeouts.{name} is {format_duration(value)}, but the frameworks would give up "
                f"first, after {format_duration(backstop)}; raise timeouts.collective"
            )
        seconds[name] = backstop  # a default follows a backstop that the user lowered
    return plan.Timeouts(**seconds)


def restarts(settings: Settings) -> plan.Restarts:
    restart = settings.restart
    _at_least("restart.max", restart.max, 0)
    return plan.Restarts(restart.max, _seconds("restart.reset_after", restart.reset_after))


def checkpoints(settings: Settings, url: str, start_from: str | None = None) -> plan.Checkpoints:
    given = settings.checkpoint
    steps = seconds = None
    if isinstance(given.every, int) or given.every.isdecimal():
        steps = _at_least("checkpoint.every", int(given.every), 1)
    elif given.every != "auto":
        seconds = _seconds("checkpoint.every", given.every)
    _at_least("checkpoint.keep", given.keep, 1)
    ends: dict[str, Literal["min", "max"]] = {"min": "min", "max": "max"}
    if given.best_is not in ends:
        raise invalid("checkpoint.best_is", given.best_is)
    return plan.Checkpoints(
        url=url,
        every_steps=steps,
        every_seconds=seconds,
        keep=given.keep,
        keep_every=_at_least("checkpoint.keep_every", given.keep_every, 1),
        keep_best=given.keep_best,
        best_is=ends[given.best_is],
        max_outage=_seconds("checkpoint.max_outage", given.max_outage),
        start_from=start_from,
    )


def resume_mode(settings: Settings) -> str:
    if settings.run.resume not in ("auto", "always", "never"):
        raise invalid("run.resume", settings.run.resume)
    return settings.run.resume


def workers_per_node(settings: Settings) -> int | Literal["gpu"] | None:
    value = settings.workers.per_node
    if value is None:
        return None
    if value == "gpu":
        return "gpu"
    if not str(value).isdecimal() or not 1 <= int(value) <= _MAX_WORKERS:
        raise invalid("workers.per_node", value)
    return int(value)


def _seconds(key: str, value: Duration) -> float:
    try:
        return parse_duration(value)
    except ValueError:
        raise invalid(key, value) from None


def _at_least(key: str, value: int | None, least: int) -> int | None:
    if value is not None and value < least:
        raise invalid(key, value)
    return value
