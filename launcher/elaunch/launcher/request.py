"""From the composed config and the command line to what is to be run. Nothing is written yet."""

import json
import os
import shlex
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from elaunch.checkpoint.storage import is_local
from elaunch.config import cause_files, monitoring, overrides, parsing, recipes, settings
from elaunch.config.compose import Config, to_yaml
from elaunch.config.experiment import digest
from elaunch.forkserver.spawning import PROGRAM
from elaunch.launcher import placement, resources
from elaunch.launcher.malloc import preload_variables
from elaunch.launcher.targets import target_of
from elaunch.monitoring.dispatcher import MonitoringConfig
from elaunch.protocol import plan
from elaunch.protocol.errors import UsageError
from elaunch.protocol.joining import ExternalCluster
from elaunch.protocol.text import encodable
from elaunch.system import accelerators, run_folder
from elaunch.system.redaction import redact, without_logins

_LONGEST_FACT = 4000
_LINE_PREFIX = "[${role_name}${local_rank}]:"


@dataclass(frozen=True)
class Request:
    name: str
    run_dir: Path  # as the user gave it
    resume: str
    target: list[str]  # see `targets`
    variables: dict[str, str]  # for the ranks
    experiment: dict[str, str]
    workers_per_node: int
    workers: plan.WorkerConfig
    logs: plan.LogConfig
    restarts: plan.RestartConfig
    timeouts: plan.TimeoutConfig
    checkpoints: plan.CheckpointConfig
    diagnosis: plan.DiagnosisConfig
    replay: int | None
    config_yaml: str
    notices: list[str]
    nodes: plan.NodeConfig
    hardware: plan.Hardware
    meeting: placement.JoinSettings | None
    cluster: ExternalCluster | None
    fixed: dict[str, str]  # what all nodes must have alike, beside the experiment
    needs_store: bool  # it is known that the ranks will use checkpoint.url
    waits_for_store: bool  # even for one that this run folder has never used
    monitoring: MonitoringConfig
    defaults: dict[str, str] = field(default_factory=dict)  # for the facts an experiment lacks


def request_for(config: Config, options: list[str], script: list[str], runs: str) -> Request:
    """`script` is the script's path and its arguments, or empty. `options` came before it.

    It `runs` as a script, a module or a program.
    """
    given, recipe = config.settings, config.recipe
    target = target_of(recipe, script, runs)
    name = given.run.name or _of_task(recipe.name if recipe else _name(script[0], runs))
    hardware = plan.Hardware() if given.cluster.address else accelerators.survey(os.environ)
    workers = resources.workers_per_node(given, hardware, recipe is not None)
    prefix = os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE") or _LINE_PREFIX
    run_dir = Path(os.path.expanduser(given.run.dir or f"runs/{name}"))
    if not is_local(given.run.dir or name):
        raise UsageError("run.dir must be a folder; a URL for checkpoints goes in checkpoint.url")
    url = _absolute(given.checkpoint.url or str(run_dir / run_folder.CHECKPOINTS))
    start_from = _absolute(given.checkpoint.start_from) if given.checkpoint.start_from else None
    logs = parsing.logs(given, prefix)
    texts = [name, os.path.abspath(run_dir), url, start_from, given.workers.role, given.nodes.id]
    for text in (*texts, prefix, logs.dir, *logs.duplicates[0], *logs.duplicates[1]):
        if text and encodable(text) != text:
            raise UsageError(f"{encodable(text)} is not valid UTF-8; choose another name")
    variables = preload_variables(given.memory.allocator)
    if recipe:
        variables[plan.RECIPE_VARIABLE] = json.dumps(recipe.settings, default=str)
    meeting = placement.meeting_of(given)
    if meeting and meeting.is_on_one_host and "OMP_NUM_THREADS" not in os.environ:
        variables["OMP_NUM_THREADS"] = "1"  # as for several workers of one node
    if cluster := placement.cluster_of(given, workers, run_dir, url):
        target = placement.target_on(cluster, target)
        variables = placement.variables_to_send(given) | variables
    alone = not (meeting or cluster)
    nodes = parsing.lone_node(given, config.overridden) if alone else parsing.nodes(given)
    nodes, device_notices = resources.fit_nodes(given, hardware, nodes)
    has_gpus = resources.has_gpus(hardware)
    fixed = {
        "workers.per_node": workers,
        "nodes.id": given.nodes.id,
        "run.replay": given.run.replay,
    }
    fixed["recipe.steps"] = recipe.settings.get("steps") if recipe else None
    request = Request(
        name=name,
        run_dir=run_dir,
        resume=parsing.resume_mode(given),
        target=target,
        variables=variables,
        experiment=_experiment(recipe, script, runs),
        workers_per_node=workers,
        workers=plan.WorkerConfig(
            given.workers.role,
            given.nodes.id,
            resources.own_devices(given, hardware, workers),
            parsing.stop_signals(given),
        ),
        logs=logs,
        restarts=_restarts(given, bool(cluster or (meeting and has_gpus))),
        timeouts=parsing.timeouts(given, config.overridden),
        checkpoints=parsing.checkpoints(given, url, start_from),
        diagnosis=_diagnosis(given, run_dir, options, script),
        replay=given.run.replay,
        config_yaml=redact(to_yaml(given)),
        notices=[*_notices(given, target, runs, alone), *device_notices],
        nodes=nodes,
        hardware=hardware,
        meeting=meeting,
        cluster=cluster,
        fixed={key: _fact(value) for key, value in fixed.items() if value is not None},
        needs_store=bool(given.checkpoint.url or recipe),
        waits_for_store=given.checkpoint.wait_at_launch,
        monitoring=_monitoring(given, meeting),
    )
    if recipe:
        recipes.check(recipe)
        defaults = {f"recipe.{k}": _fact(v) for k, v in recipes.schema_defaults(recipe).items()}
        request = replace(request, defaults=defaults)
    return request


def _diagnosis(
    given: settings.Settings, run_dir: Path, options: list[str], script: list[str]
) -> plan.DiagnosisConfig:
    causes = Path(os.path.expanduser(given.logs.causes)) if given.logs.causes else None
    folders = (os.path.abspath(run_dir), os.getcwd(), tempfile.gettempdir(), "/dev/shm")
    # A replay has no monitoring, and its command must not give the webhook away.
    kept = (word for word in options if not overrides.key_of(word).startswith("monitor."))
    before = ["elaunch", *(word for word in kept if word != "--")]
    after = ["--"] * ("--" in options) + script
    return plan.DiagnosisConfig(
        causes=cause_files.load(causes),
        side_logs=tuple(
            encodable(os.path.abspath(os.path.expanduser(p))) for p in given.logs.extra
        ),
        log_size=parsing.log_size(given),
        memory_limit=parsing.memory_limit(given),
        folders=tuple(map(encodable, folders)),
        command=(encodable(shlex.join(before)), encodable(shlex.join(after))),
    )


def _monitoring(
    given: settings.Settings, meeting: placement.JoinSettings | None
) -> MonitoringConfig:
    """None for a replay, which would pass for its run, or for a node that cannot be the head."""
    if given.run.replay is not None or (meeting and meeting.rank):
        return MonitoringConfig()
    return MonitoringConfig(
        monitoring.listen_address(given.monitor),
        monitoring.tensorboard_folder(given.monitor),
        monitoring.webhook_url(given.monitor),
    )


def _restarts(given: settings.Settings, gpus_afar: bool) -> plan.RestartConfig:
    """XLA tunes its GPU kernels on all nodes together, so none may have a program cached alone."""
    restarts = parsing.restarts(given)
    no_cache = "JAX_COMPILATION_CACHE_DIR" in os.environ or gpus_afar
    return msgspec.structs.replace(restarts, compile_cache=False) if no_cache else restarts


def _name(script: str, runs: str) -> str:
    return script.removesuffix(".__main__") if runs == "module" else Path(script).stem


def _of_task(name: str) -> str:
    """The tasks of one of Slurm's job arrays are runs of their own."""
    task = os.environ.get("SLURM_ARRAY_TASK_ID", "")
    return f"{name}/{task}" if task.isdecimal() else name


def _notices(given: settings.Settings, target: list[str], runs: str, alone: bool) -> list[str]:
    notices = []
    if alone and given.nodes.max > 1:
        notices.append("with no --rdzv-endpoint (nodes.endpoint), no other node can join")
    elif alone and (given.nodes.endpoint or given.nodes.address):
        notices.append("on one node the ranks meet on 127.0.0.1, at a free port, whatever is named")
    if given.cluster.address and given.cluster.code != "none":
        notices.append(
            "the ranks run in a copy of cluster.code that Ray removes, so give the script absolute "
            "paths for what it writes"
        )
    if runs != "program" and target[:2] == [PROGRAM, os.environ.get("PYTHON_EXEC")]:
        notices.append("PYTHON_EXEC is another Python, so the script is run as with --no-python")
    return notices


def _experiment(recipe: recipes.Recipe | None, script: list[str], runs: str) -> dict[str, str]:
    """What must stay the same for a launch to count as the same experiment."""
    facts: dict[str, Any] = {}
    if script:
        named = os.path.relpath(script[0]) if runs == "script" else script[0]
        facts |= {runs: named, "arguments": script[1:]}
    if recipe:
        facts |= {"recipe": recipe.name, "recipe.entry": recipe.entry.module or recipe.entry.script}
        facts |= {f"recipe.{k}": v for k, v in recipe.settings.items() if k != "steps"}
        # Shell completion adds a slash, and that is the same data.
        if isinstance(data := facts.get("recipe.data"), str) and is_local(data):
            facts["recipe.data"] = os.path.normpath(data)
    return {key: _fact(value) for key, value in facts.items()}


def _fact(value: Any) -> str:
    """Safe to store and show. What that hides still counts, by its hash; a login does not."""
    text = without_logins(encodable(json.dumps(value, ensure_ascii=False, default=str)))
    shown = redact(text)[:_LONGEST_FACT]
    return text if shown == text else f"{shown} #{digest(text)}"


def _absolute(url: str) -> str:
    """A script may change its directory."""
    return os.path.abspath(os.path.expanduser(url)) if is_local(url) else url
