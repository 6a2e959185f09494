"""Every setting, with its type, default and meaning. `checked` reads their values.

Hydra reads these classes as a structured config. This module does not import it. `--help` and the
tables in docs/settings.md come from here: after a change, run docs/write_settings.py.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from elaunch.protocol.errors import UsageError, did_you_mean

T = TypeVar("T")
Duration = int | float | str

MAX_WORKERS, MAX_NODES = 1024, 16_384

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
        f"a number from 1 to {MAX_WORKERS}, or gpu, cpu or auto",
        "Defaults to 1 for a script. For a recipe: one per GPU, 1 on a TPU host, or else 2.",
    )
    role: str = _setting("default", "a name", "The ranks' ROLE_NAME.")
    virtual_local_rank: bool = _setting(
        False, "true or false", "Each rank sees only its own GPU, and has LOCAL_RANK=0."
    )


@dataclass
class NodeSettings:
    min: int = _setting(1, "a whole number, 1 or more", "The fewest nodes to run on.")
    max: int = _setting(
        1,
        "a whole number, 1 or more",
        f"The most to run on, up to {MAX_NODES:,}; others are spares.",
    )
    allowed: list[str] = _list(
        [],
        "a list of counts from nodes.min to nodes.max",
        "The job can run on these counts only; with none, on any.",
    )
    endpoint: str | None = _setting(
        None, "HOST or HOST:PORT", "Where the nodes find their head. The port defaults to 29400."
    )
    rank: int | None = _setting(
        None, "a whole number, 0 or more", "0 is the head. Defaults to 0 on the endpoint's host."
    )
    address: str | None = _setting(
        None, "an address or a name", "This node's. Defaults to that of its route to the head."
    )
    id: str | None = _setting(None, "a name", "TORCHELASTIC_RUN_ID. Defaults to the run's id.")
    gather: Duration = _duration(
        "10s", "At the start, with nodes.min there, the wait for more. It can be 0."
    )
    wait: Duration = _duration("30m", "For nodes while there are too few, and for the head.")
    silence: Duration = _duration(
        "8s", "A node that is not heard for this long is lost. At least 2s. A lone node gets 10m."
    )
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
    tpus: int = _setting(
        0, "a whole number, 0 or more", "The same for TPU chips: all of a host's, such as 4."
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
        "Failures allowed in a launch. Defaults to 10 if the script calls elaunch.init, else 0.",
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
    first_step: Duration = _duration(
        "30m", "From joining to the end of an attempt's first step, compilation included."
    )
    step: Duration = _duration("10m", "For every later step.")
    checkpoint: Duration = _duration("30m", "For one save or restore.")
    shutdown: Duration = _duration("25s", "For the ranks to save and exit after SIGTERM.")
    stuck: Duration = _duration(
        "2m", "After XLA warns of a stuck rendezvous, with no progress and no compile since."
    )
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
    wait_at_launch: bool = _setting(
        False,
        "true or false",
        "Wait for a store that fails even if this run folder has never used it, as on a new pod.",
    )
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
        "A node's budget for snapshots. auto is half of what the ranks leave; 0 turns them off.",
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
    max_size: int | str = _setting(
        "256MiB", _SIZE, "For one rank's log in one attempt. The newest lines are kept."
    )
    dir: str | None = _setting(
        None,
        "a folder",
        "For the files of redirects, tee and @record. Defaults to the attempt's log folder.",
    )
    redirects: str = _setting("0", _STREAMS, "Streams that go to files instead of the console.")
    tee: str = _setting("0", _STREAMS, "Streams that go to both, with the rank before each line.")
    ranks: list[str] = _list(
        [], "a list of local ranks", "The console shows only these; with none, all."
    )
    duplicate_stdout: list[str] = _list(
        [], "a list of texts", "Lines of a tee that hold one also go to filtered_stdout.log."
    )
    duplicate_stderr: list[str] = _list(
        [], "a list of texts", "The same for standard error and filtered_stderr.log."
    )


@dataclass
class MonitorSettings:
    listen: int | str | None = _setting(
        None, "PORT or HOST:PORT", "Serves /metrics and /health; on loopback, if no host is named."
    )
    tensorboard: bool | str | None = _setting(
        False,
        "true, false or a folder",
        "Writes the metrics for TensorBoard; true puts them in <run.dir>/tensorboard.",
    )
    webhook: str | None = _setting(
        None,
        "an http or https URL, or env:NAME for a variable that holds one",
        "Is told of each incident, and of the run's end.",
    )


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
    monitor: MonitorSettings = field(default_factory=MonitorSettings)
    recipe: dict[str, Any] = field(default_factory=dict)


def fields() -> Iterator[tuple[str, dataclasses.Field[Any]]]:
    """Each setting by its dotted key."""
    for name, group in vars(Settings()).items():
        if dataclasses.is_dataclass(group):
            yield from ((f"{name}.{each.name}", each) for each in dataclasses.fields(group))


def default_of(setting: dataclasses.Field[Any]) -> str | None:
    """As it would be typed."""
    if callable(setting.default_factory):
        return f"[{','.join(setting.default_factory())}]"
    if isinstance(setting.default, bool):
        return str(setting.default).lower()
    return None if setting.default is None else str(setting.default)


def invalid(key: str, value: object) -> UsageError:
    takes = dict(fields())[key].metadata["takes"]
    words = takes.replace(",", "").split() if " or " in takes else []
    hint = did_you_mean(value, [w for w in words if len(w) > 2]) if isinstance(value, str) else ""
    return UsageError(f"{key}={value} is not valid: it takes {takes}.{hint}")
