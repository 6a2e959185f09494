"""The settings' values as the rest of elaunch takes them. One with no meaning is refused."""

import contextlib
import os
import re
import signal
from collections.abc import Collection

from elaunch.config import monitoring
from elaunch.config.settings import (
    MAX_NODES,
    MAX_WORKERS,
    Duration,
    NodeSettings,
    Settings,
    TimeoutSettings,
    invalid,
)
from elaunch.protocol import plan
from elaunch.protocol.errors import UsageError
from elaunch.protocol.text import STREAMS_PATTERN, format_duration, parse_duration, parse_size

_LEAST_SILENCE = 2.0
_UNCATCHABLE = {"SIGKILL", "SIGSTOP", "SIGCHLD"}
_LEAST_SIZE = 1 << 20


def check(settings: Settings) -> None:
    """Refuse values that have the right type and no meaning."""
    for read in (resume_mode, workers_per_node, restarts, timeouts, memory_limit, log_size):
        read(settings)
    checkpoints(settings, "")
    logs(settings, "")
    stop_signals(settings)
    nodes(settings)
    monitoring.check(settings.monitor)
    _at_least("cluster.gpus", settings.cluster.gpus, 0)
    _at_least("cluster.tpus", settings.cluster.tpus, 0)
    _at_least("cluster.cpus", settings.cluster.cpus, 1)
    _at_least("run.replay", settings.run.replay, 0)


def timeouts(settings: Settings, overridden: Collection[str] = ()) -> plan.TimeoutConfig:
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
    return plan.TimeoutConfig(**seconds, chosen=chosen, warn_only=on_expiry == "warn")


def restarts(settings: Settings) -> plan.RestartConfig:
    restart = settings.restart
    _at_least("restart.max", restart.max, 0)
    _at_least("restart.max_skips", restart.max_skips, 0)
    skips = _one_of("restart.on_repeat", restart.on_repeat, "stop", "skip") == "skip"
    reset_after = _seconds("restart.reset_after", restart.reset_after)
    max_skips = restart.max_skips if skips else None
    return plan.RestartConfig(
        restart.max, reset_after, max_skips, warm=restart.warm, compile_cache=restart.compile_cache
    )


def memory_limit(settings: Settings) -> int | None:
    limit = settings.memory.limit
    return None if limit is None else _size("memory.limit", limit)


def log_size(settings: Settings) -> int:
    return _size("logs.max_size", settings.logs.max_size)


def checkpoints(
    settings: Settings, url: str, start_from: str | None = None
) -> plan.CheckpointConfig:
    given = settings.checkpoint
    steps = seconds = None
    if isinstance(given.every, int) or given.every.isdecimal():
        steps = _at_least("checkpoint.every", int(given.every), 1)
    elif given.every != "auto":
        seconds = _seconds("checkpoint.every", given.every)
    _at_least("checkpoint.keep", given.keep, 1)
    best_is = _one_of("checkpoint.best_is", given.best_is, "min", "max")
    return plan.CheckpointConfig(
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


def logs(settings: Settings, prefix: str) -> plan.LogConfig:
    given = settings.logs
    if not all(rank.strip().isdecimal() for rank in given.ranks):
        raise invalid("logs.ranks", ",".join(given.ranks))
    has_dir = given.dir not in (None, "", os.devnull)
    return plan.LogConfig(
        os.path.abspath(os.path.expanduser(given.dir or "")) if has_dir else None,
        _streams("logs.redirects", given.redirects),
        _streams("logs.tee", given.tee),
        frozenset(map(int, given.ranks)),
        (tuple(given.duplicate_stdout), tuple(given.duplicate_stderr)),
        prefix,
    )


def _streams(key: str, value: str) -> plan.StreamSelection:
    if not re.fullmatch(STREAMS_PATTERN, value, re.ASCII):
        raise invalid(key, value)
    if ":" not in value:
        return plan.StreamSelection(int(value))
    pairs = (pair.split(":") for pair in value.split(","))
    return plan.StreamSelection(by_rank={int(rank): int(streams) for rank, streams in pairs})


def stop_signals(settings: Settings) -> tuple[int, ...]:
    names = {name.strip().upper() for name in settings.run.signals} | {"SIGTERM", "SIGINT"}
    if unknown := sorted(names - signal.Signals.__members__.keys() | names & _UNCATCHABLE):
        raise invalid("run.signals", unknown[0])
    return tuple(sorted(signal.Signals[name].value for name in names))


def nodes(settings: Settings) -> plan.NodeConfig:
    given = settings.nodes
    if not 1 <= given.min <= given.max:
        raise UsageError(
            f"nodes.min={given.min} must be 1 or more, and no more than nodes.max={given.max}"
        )
    if given.max > MAX_NODES:
        raise UsageError(f"nodes.max={given.max} is over the limit of {MAX_NODES}")
    counts = range(given.min, given.max + 1)
    if not all(each.strip().isdecimal() and int(each) in counts for each in given.allowed):
        raise invalid("nodes.allowed", ",".join(given.allowed))
    _at_least("nodes.rank", given.rank, 0)
    if (silence := _seconds("nodes.silence", given.silence)) < _LEAST_SILENCE:
        raise UsageError(f"nodes.silence must be {format_duration(_LEAST_SILENCE)} or more")
    return plan.NodeConfig(
        tuple(sorted({*map(int, given.allowed)} or counts)),
        0.0 if given.gather in (0, "0s") else _seconds("nodes.gather", given.gather),
        _seconds("nodes.wait", given.wait),
        silence,
    )


def lone_node(settings: Settings, overridden: Collection[str]) -> plan.NodeConfig:
    """No network can cut it off, and its snapshots would go with it, so by default it gets long."""
    if "nodes.silence" in overridden or settings.nodes.silence != NodeSettings.silence:
        return plan.NodeConfig(silence=nodes(settings).silence)
    return plan.NodeConfig()


def resume_mode(settings: Settings) -> str:
    return _one_of("run.resume", settings.run.resume, "auto", "always", "never")


def workers_per_node(settings: Settings) -> int | str | None:
    value = settings.workers.per_node
    if value in (None, "gpu", "cpu", "auto"):
        return value
    if not str(value).isdecimal() or not 1 <= int(str(value)) <= MAX_WORKERS:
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
