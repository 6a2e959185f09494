"""`elaunch.init` and `elaunch.recipe_settings`: how a script gets its job and its settings."""

import importlib.util
import json
import os
import secrets
from dataclasses import replace
from typing import Any, Literal, TypeVar, overload

import msgspec

from elaunch import frameworks
from elaunch.checkpoint import fencing, plugins, step_folders
from elaunch.checkpoint.group import Group
from elaunch.checkpoint.storage import open_folder
from elaunch.config import parsing, settings
from elaunch.frameworks import private_apis
from elaunch.protocol.errors import UsageError
from elaunch.protocol.events import Stage
from elaunch.protocol.plan import (
    RECIPE_VARIABLE,
    RankContext,
    RunConfig,
    TimeoutConfig,
)
from elaunch.system.packages import install_hint
from elaunch.worker import rank_plugin
from elaunch.worker.job import Job
from elaunch.worker.link import AgentLink
from elaunch.worker.program.attaching import link_for_api, spawned_link
from elaunch.worker.spawned.origin import has_own_rank

T = TypeVar("T")

URL_VARIABLE = "ELAUNCH_CHECKPOINT_URL"

_jobs: list[Job] = []


def init(framework: Literal["torch", "jax"]) -> Job:
    """Set up this worker for training, and return its `Job`.

    This picks the worker's device and joins the other ranks, unless the script has already joined
    them. Call it once, before you build the model.

    It also works under plain python or torchrun. There, set ELAUNCH_CHECKPOINT_URL to store
    checkpoints.
    """
    if framework not in frameworks.NAMES:
        raise UsageError(f'elaunch.init takes "torch" or "jax", not {framework!r}')
    if importlib.util.find_spec(framework) is None:
        raise UsageError(f"{framework} is not installed. {install_hint(framework)}")
    _check_if_spawned(framework)
    link = link_for_api()
    # A notebook may start one job after another, but a launched rank has exactly one job.
    if link.rank_context and _jobs:
        raise UsageError("elaunch.init was called twice; pass the first job on instead")
    link.page.set_uses_api()
    timeouts = (
        link.rank_context.run.timeouts
        if link.rank_context
        else parsing.timeouts(settings.Settings())
    )
    private_apis.warn_through(link.warn_once)
    device = frameworks.get(framework).join(link, timeouts)
    group = Group(*plugins.get(framework).kv_store() or ())
    group = replace(group, timeout=timeouts.collective)
    frameworks.get(framework).make_resumable()
    context = link.rank_context or _context_without_launcher(group, link, timeouts)
    _jobs[:] = [_new_job(context, group, device, link)]
    return _jobs[0]


def _check_if_spawned(framework: str) -> None:
    """Snapshots and agreed steps need ranks that elaunch has started."""
    if not (watched := spawned_link()):
        return
    fix = "run the training function directly, with workers.per_node=N"
    if watched.page.status().stage < Stage.JOINED and not has_own_rank():
        raise UsageError(
            "elaunch.init cannot tell the rank of a process that the script or mpirun has "
            f"started; {fix}"
        )
    watched.warn_once(
        "these ranks were not started by elaunch, so elaunch.init works as under torchrun: it "
        f"takes no snapshots, and stores checkpoints only if {URL_VARIABLE} is set. To get "
        f"both, {fix}"
    )


def job_for_adapter(link: AgentLink, group: Group, device: Any) -> Job:
    """Return the rank's one job. A framework has chosen the device and joined the ranks."""
    assert link.rank_context
    if not _jobs:
        group = replace(group, timeout=link.rank_context.run.timeouts.collective)
        _jobs.append(_new_job(link.rank_context, group, device, link))
    return _jobs[0]


def _new_job(context: RankContext, group: Group, device: Any, link: AgentLink) -> Job:
    plugin = rank_plugin.load() if link.rank_context else None
    return (plugin.job_class if plugin else Job)(context, group, device, link)


@overload
def recipe_settings() -> dict[str, Any]: ...
@overload
def recipe_settings(schema: type[T]) -> T: ...
def recipe_settings(schema: Any = dict) -> Any:
    """Return this run's `recipe.*` settings, as a dict or as an instance of dataclass `schema`."""
    try:
        # A setting may be infinite, which `json` accepts and msgspec does not.
        return msgspec.convert(json.loads(os.environ.get(RECIPE_VARIABLE, "{}")), schema)
    except msgspec.ValidationError as error:
        raise UsageError(
            f"bad recipe settings: {error}. Start this with `elaunch +recipe=NAME`"
        ) from None


def _context_without_launcher(
    group: Group, link: AgentLink, timeouts: TimeoutConfig
) -> RankContext:
    """Without a launcher, rank 0 picks the run's id and claims the checkpoint folder."""
    url = os.environ.get(URL_VARIABLE, "")

    def claim() -> tuple[str, int]:
        if not url:
            link.log(f"no launcher and no {URL_VARIABLE}, so no checkpoints are stored")
            return secrets.token_hex(6), 0
        root = open_folder(url)
        newest = step_folders.newest_manifest(root)
        link.log(f"no launcher; checkpoints go to {root}")
        run_id = newest.origin.run_id if newest and newest.origin else secrets.token_hex(6)
        return run_id, fencing.claim_generation(root)

    run_id, generation = group.lead(claim, tuple[str, int])
    checkpoints = parsing.checkpoint(settings.Settings(), url)
    return RankContext(
        RunConfig(run_id, os.getcwd(), generation, None, timeouts, checkpoints), attempt=0
    )
