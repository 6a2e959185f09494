"""Every setting, with its type, default and meaning, and the checks on its value.

Hydra reads these classes as a structured config. This module does not import it.
"""

import contextlib
import dataclasses
import os
import re
import signal
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from elaunch import plan
from elaunch.errors import UsageError, did_you_mean
from elaunch.text import STREAMS_PATTERN, format_duration, parse_duration, parse_size

T = TypeVar("T")
Duration = int | float | str

_MAX_WORKERS, _MAX_NODES = 1024, 16_384
_LEAST_SILENCE = 2.0
_UNCATCHABLE = {"SIGKILL", "SIGSTOP", "SIGCHLD"}
_LEAST_SIZE = 1 << 20
_SIZE = "a size of 1MiB or more, such as 512MiB or 2GiB"
_STREAMS = "0, 1 (stdout), 2 (stderr), 3 (both), or those by local rank, as in 0:1,1:3"


def _setting(default: T, takes: str, meaning: str) -> T:
    return field(default=default, metadata={"takes": takes, "meaning": meaning})


def _duration(default: str, meaning: str) -> Duration:
    return _setting(default, "a duration, such as 90s, 10m or 2h", meaning)


def _list(default: list[str], takes: str, meaning: str) -> list[str]:
    return field(default_factory=default.copy, metadata={"takes": takes, "meaning": meaning})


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
    replay: int | None = _setting(
        None, "a step", "Run from the checkpoint before this step to its end, and store nothing."
    )
    signals: list[str] = _list(
        ["SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT"],
        "a list of signals, such as SIGUSR1",
        "These stop the run. SIGTERM and SIGINT always do.",
    )


@dataclass
class WorkerSettings:
    per_node: int | str | None = _setting(
        None,
        f"a number from 1 to {_MAX_WORKERS}, or gpu, cpu or auto",
        "Defaults to 1 for a script; for a recipe, to one per GPU, or 2 with none.",
    )
    role: str = _setting("default", "a name", "The ranks' ROLE_NAME.")
    virtual_local_rank: bool = _setting(
        False, "true or false", "Each rank sees only its own GPU, and has LOCAL_RANK=0."
    )


@dataclass
class NodeSettings:
    min: int = _setting(1, "a whole number, 1 or more", "The fewest nodes to run on.")
    max: int = _setting(1, "a whole number, 1 or more", "The most to run on; others are spares.")
    allowed: list[str] = _list(
        [], "a list of counts from nodes.min to nodes.max", "The job can run on these counts only."
    )
    endpoint: str | None = _setting(None, "HOST or HOST:PORT", "Where the nodes find their head.")
    rank: int | None = _setting(
        None, "a whole number, 0 or more", "0 is the head. Defaults to 0 on the endpoint's host."
    )
    address: str | None = _setting(
        None, "an address or a name", "This node's. Defaults to that of its route to the head."
    )
    id: str | None = _setting(None, "a name", "TORCHELASTIC_RUN_ID. Defaults to the run's id.")
    gather: Duration = _duration("10s", "At the start, with nodes.min there, the wait for more.")
    wait: Duration = _duration("30m", "For nodes while there are too few, and for the head.")
    silence: Duration = _duration("8s", "A node that is not heard for this long is lost.")
    rejoin: bool = _setting(
        False, "true or false", "When the head is preempted, wait for a new one instead of exiting."
    )
    strict: bool = _setting(
        True, "true or false", "Refuse a node whose script, arguments or recipe differ."
    )


@dataclass
class ClusterSettings:
    address: str | None = _setting(None, "auto or HOST:PORT", "An existing Ray cluster to run on.")
    gpus: int | None = _setting(
        None,
        "a whole number, 0 or more",
        "Reserved there for each node. Defaults to one for each worker, if the cluster has GPUs.",
    )
    cpus: int | None = _setting(
        None, "a whole number, 1 or more", "The same for cores. Defaults to one for each worker."
    )
    code: str = _setting(".", "a folder, or none", "Is sent to the nodes, whose ranks run in it.")
    env: list[str] = _list(
        [], "a list of variables' names, with * for any text", "These are sent to the ranks."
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
    on_repeat: str = _setting(
        "stop", "stop or skip", "After the same failure at the same step three times running."
    )
    max_skips: int = _setting(10, "a whole number, 0 or more", "Steps that a run may skip in all.")
    warm: bool = _setting(
        True, "true or false", "Fork ranks from a process that has their imports."
    )
    compile_cache: bool = _setting(
        True, "true or false", "Keep JAX's compiled programs in the run folder, for later attempts."
    )


@dataclass
class TimeoutSettings:
    rendezvous: Duration = _duration("5m", "For all ranks to join, from the first arrival.")
    first_step: Duration = _duration("30m", "For an attempt's first step, compilation included.")
    step: Duration = _duration("10m", "For every later step.")
    checkpoint: Duration = _duration("30m", "For one save or restore.")
    shutdown: Duration = _duration("25s", "For the ranks to save and exit after SIGTERM.")
    stuck: Duration = _duration("2m", "After XLA warns of a stuck rendezvous, with no progress.")
    collective: Duration = _duration(
        "1h", "The frameworks' own timeouts, a backstop. No deadline or phase may be longer."
    )
    on_expiry: str = _setting("kill", "kill or warn", "warn turns off every kill for slowness.")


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
    allow_non_finite: list[str] = _list(
        [], "a list of paths in the state, with * for any text", "These may hold NaN or infinities."
    )


@dataclass
class SnapshotSettings:
    memory: int | str = _setting(
        "auto",
        "a size such as 512MiB or 2GiB, auto, or 0",
        "A node's budget for snapshots in memory. auto is half of what is free; 0 turns them off.",
    )


@dataclass
class MemorySettings:
    limit: int | str | None = _setting(
        None, _SIZE, "For a node's ranks and snapshots. Defaults to the cgroup's or the host's."
    )
    allocator: str = _setting(
        "system", "system, tcmalloc, jemalloc or a library's path", "Preloaded into the ranks."
    )


@dataclass
class LogSettings:
    extra: list[str] = _list(
        ["/tmp/tpu_logs"], "a list of files, folders or globs", "Side logs to search for evidence."
    )
    causes: str | None = _setting(None, "a YAML file", "Your own known causes, with their advice.")
    max_size: int | str = _setting("256MiB", _SIZE, "For one rank's log in one attempt.")
    dir: str | None = _setting(None, "a folder", "For the files of redirects, tee and @record.")
    redirects: str = _setting("0", _STREAMS, "Streams that go to files instead of the console.")
    tee: str = _setting("0", _STREAMS, "Streams that go to both, with the rank before each line.")
    ranks: list[str] = _list([], "a list of local ranks", "The console shows only these.")
    duplicate_stdout: list[str] = _list(
        [], "a list of texts", "Lines of a tee that hold one also go to filtered_stdout.log."
    )
    duplicate_stderr: list[str] = _list([], "a list of texts", "The same for standard error.")


@dataclass
class Settings:
    run: RunSettings = field(default_factory=RunSettings)
    workers: WorkerSettings = field(default_factory=WorkerSettings)
    nodes: NodeSettings = field(default_factory=NodeSettings)
    cluster: ClusterSettings = field(default_factory=ClusterSettings)
    restart: RestartSettings = field(default_factory=RestartSettings)
    timeouts: TimeoutSettings = field(default_factory=TimeoutSettings)
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)
    snapshot: SnapshotSettings = field(default_factory=SnapshotSettings)
    memory: MemorySettings = field(default_factory=MemorySettings)
    logs: LogSettings = field(default_factory=LogSettings)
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
    for read in (resume_mode, workers_per_node, restarts, timeouts, memory_limit, log_size):
        read(settings)
    checkpoints(settings, "")
    logs(settings, "")
    stop_signals(settings)
    nodes(settings)
    _at_least("cluster.gpus", settings.cluster.gpus, 0)
    _at_least("cluster.cpus", settings.cluster.cpus, 1)
    _at_least("run.replay", settings.run.replay, 0)


def timeouts(settings: Settings, overridden: Collection[str] = ()) -> plan.Timeouts:
    given = dict(vars(settings.timeouts))
    on_expiry = _one_of("timeouts.on_expiry", given.pop("on_expiry"), "kill", "warn")
    seconds = {name: _seconds(f"timeouts.{name}", value) for name, value in given.items()}
    chosen = frozenset(
        name
        for name, value in given.items()
        if value != getattr(TimeoutSettings, name) or f"timeouts.{name}" in overridden
    )
    backstop = seconds["collective"]
    for name, value in seconds.items():
        if value <= backstop:
            continue
        if name in chosen:
            raise UsageError(
                f"timeouts.{name} is {format_duration(value)}, but the frameworks would give up "
                f"first, after {format_duration(backstop)}; raise timeouts.collective"
            )
        seconds[name] = backstop  # a default follows a backstop that the user lowered
    return plan.Timeouts(**seconds, chosen=chosen, warn_only=on_expiry == "warn")


def restarts(settings: Settings) -> plan.Restarts:
    restart = settings.restart
    _at_least("restart.max", restart.max, 0)
    _at_least("restart.max_skips", restart.max_skips, 0)
    skips = _one_of("restart.on_repeat", restart.on_repeat, "stop", "skip") == "skip"
    reset_after = _seconds("restart.reset_after", restart.reset_after)
    max_skips = restart.max_skips if skips else None
    return plan.Restarts(
        restart.max, reset_after, max_skips, warm=restart.warm, compile_cache=restart.compile_cache
    )


def memory_limit(settings: Settings) -> int | None:
    limit = settings.memory.limit
    return None if limit is None else _size("memory.limit", limit)


def log_size(settings: Settings) -> int:
    return _size("logs.max_size", settings.logs.max_size)


def checkpoints(settings: Settings, url: str, start_from: str | None = None) -> plan.Checkpoints:
    given = settings.checkpoint
    steps = seconds = None
    if isinstance(given.every, int) or given.every.isdecimal():
        steps = _at_least("checkpoint.every", int(given.every), 1)
    elif given.every != "auto":
        seconds = _seconds("checkpoint.every", given.every)
    _at_least("checkpoint.keep", given.keep, 1)
    best_is = _one_of("checkpoint.best_is", given.best_is, "min", "max")
    return plan.Checkpoints(
        url=url,
        every_steps=steps,
        every_seconds=seconds,
        keep=given.keep,
        keep_every=_at_least("checkpoint.keep_every", given.keep_every, 1),
        keep_best=given.keep_best,
        best_is="min" if best_is == "min" else "max",
        max_outage=_seconds("checkpoint.max_outage", given.max_outage),
        start_from=start_from,
        allow_non_finite=tuple(given.allow_non_finite),
        snapshot_memory=_snapshot_memory(settings.snapshot.memory),
    )


def _snapshot_memory(value: int | str) -> int | None:
    if value == "auto":
        return None
    with contextlib.suppress(ValueError):
        if parse_size(value) == 0:
            return 0
    return _size("snapshot.memory", value)


def logs(settings: Settings, prefix: str) -> plan.Logs:
    given = settings.logs
    if not all(rank.strip().isdecimal() for rank in given.ranks):
        raise invalid("logs.ranks", ",".join(given.ranks))
    has_dir = given.dir not in (None, "", os.devnull)
    return plan.Logs(
        os.path.abspath(os.path.expanduser(given.dir or "")) if has_dir else None,
        _streams("logs.redirects", given.redirects),
        _streams("logs.tee", given.tee),
        frozenset(map(int, given.ranks)),
        (tuple(given.duplicate_stdout), tuple(given.duplicate_stderr)),
        prefix,
    )


def _streams(key: str, value: str) -> plan.Streams:
    if not re.fullmatch(STREAMS_PATTERN, value, re.ASCII):
        raise invalid(key, value)
    if ":" not in value:
        return plan.Streams(int(value))
    pairs = (pair.split(":") for pair in value.split(","))
    return plan.Streams(by_rank={int(rank): int(streams) for rank, streams in pairs})


def stop_signals(settings: Settings) -> tuple[int, ...]:
    names = {name.strip().upper() for name in settings.run.signals} | {"SIGTERM", "SIGINT"}
    if unknown := sorted(names - signal.Signals.__members__.keys() | names & _UNCATCHABLE):
        raise invalid("run.signals", unknown[0])
    return tuple(sorted(signal.Signals[name].value for name in names))


def nodes(settings: Settings) -> plan.Nodes:
    given = settings.nodes
    if not 1 <= given.min <= given.max:
        raise UsageError(
            f"nodes.min={given.min} must be 1 or more, and no more than nodes.max={given.max}"
        )
    if given.max > _MAX_NODES:
        raise UsageError(f"nodes.max={given.max} is over the limit of {_MAX_NODES}")
    counts = range(given.min, given.max + 1)
    if not all(each.strip().isdecimal() and int(each) in counts for each in given.allowed):
        raise invalid("nodes.allowed", ",".join(given.allowed))
    _at_least("nodes.rank", given.rank, 0)
    if (silence := _seconds("nodes.silence", given.silence)) < _LEAST_SILENCE:
        raise UsageError(f"nodes.silence must be {format_duration(_LEAST_SILENCE)} or more")
    return plan.Nodes(
        tuple(sorted({*map(int, given.allowed)} or counts)),
        0.0 if given.gather in (0, "0s") else _seconds("nodes.gather", given.gather),
        _seconds("nodes.wait", given.wait),
        silence,
    )


def resume_mode(settings: Settings) -> str:
    return _one_of("run.resume", settings.run.resume, "auto", "always", "never")


def workers_per_node(settings: Settings) -> int | str | None:
    value = settings.workers.per_node
    if value in (None, "gpu", "cpu", "auto"):
        return value
    if not str(value).isdecimal() or not 1 <= int(str(value)) <= _MAX_WORKERS:
        raise invalid("workers.per_node", value)
    return int(str(value))


def _seconds(key: str, value: Duration) -> float:
    try:
        return parse_duration(value)
    except ValueError:
        raise invalid(key, value) from None


def _size(key: str, value: int | str) -> int:
    with contextlib.suppress(ValueError):
        if (size := parse_size(value)) >= _LEAST_SIZE:
            return size
    raise invalid(key, value)


def _one_of(key: str, value: str, *choices: str) -> str:
    if value not in choices:
        raise invalid(key, value)
    return value


def _at_least(key: str, value: int | None, least: int) -> int | None:
    if value is not None and value < least:
        raise invalid(key, value)
    return value
