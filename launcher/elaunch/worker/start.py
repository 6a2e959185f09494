"""`elaunch.init` and `elaunch.recipe_settings`: how a script gets its job and its settings."""

import importlib.util
import json
import os
import secrets
from dataclasses import replace
from typing import Any, Literal, TypeVar, overload

import msgspec

from elaunch import frameworks
from elaunch.checkpoint import claims, plugins, series
from elaunch.checkpoint.group import Group
from elaunch.checkpoint.storage import open_folder
from elaunch.config import checked, settings
from elaunch.errors import UsageError, install_hint
from elaunch.frameworks import private_apis
from elaunch.plan import DRILL_VARIABLE, RECIPE_VARIABLE, Run, Seat, Timeouts
from elaunch.worker.job import Job
from elaunch.worker.link import Link
from elaunch.worker.program.attaching import link_for_api

T = TypeVar("T")

URL_VARIABLE = "ELAUNCH_CHECKPOINT_URL"

_jobs: list[Job] = []


def init(framework: Literal["torch", "jax"]) -> Job:
    """Join the group of ranks, pick this rank's device and back end, and return the job."""
    if framework not in frameworks.NAMES:
        raise UsageError(f'elaunch.init takes "torch" or "jax", not {framework!r}')
    if importlib.util.find_spec(framework) is None:
        raise UsageError(f"{framework} is not installed. {install_hint(framework)}")
    link = link_for_api()
    # A notebook may start one job after another; a rank has just the one that it was started for.
    if link.seat and _jobs:
        raise UsageError("elaunch.init was called twice; pass the first job on instead")
    link.page.set_uses_api()
    timeouts = link.seat.run.timeouts if link.seat else checked.timeouts(settings.Settings())
    private_apis.warn_through(link.warn_once)
    device = frameworks.get(framework).join(link, timeouts)
    group = Group(*plugins.get(framework).board() or ())
    group = replace(group, timeout=timeouts.collective)
    frameworks.get(framework).make_resumable()
    kind = Job
    if link.seat and DRILL_VARIABLE in os.environ:
        from elaunch.worker.faults import DrilledJob

        kind = DrilledJob
    _jobs[:] = [kind(link.seat or _own_seat(group, link, timeouts), group, device, link)]
    return _jobs[0]


@overload
def recipe_settings() -> dict[str, Any]: ...
@overload
def recipe_settings(schema: type[T]) -> T: ...
def recipe_settings(schema: Any = dict) -> Any:
    """The `recipe.*` settings of this run, as a dict or as an instance of a dataclass."""
    try:
        # Python's own JSON, because a setting may be infinite.
        return msgspec.convert(json.loads(os.environ.get(RECIPE_VARIABLE, "{}")), schema)
    except msgspec.ValidationError as error:
        raise UsageError(
            f"bad recipe settings: {error}. Start this with `elaunch +recipe=NAME`"
        ) from None


def _own_seat(group: Group, link: Link, timeouts: Timeouts) -> Seat:
    """With no launcher, the first rank does its part: it names the run and claims the folder."""
    url = os.environ.get(URL_VARIABLE, "")

    def claim() -> tuple[str, int]:
        if not url:
            link.say(f"no launcher and no {URL_VARIABLE}, so no checkpoints are stored")
            return secrets.token_hex(6), 0
        root = open_folder(url)
        newest = series.newest_manifest(root)
        link.say(f"no launcher; checkpoints go to {root}")
        run_id = newest.origin.run_id if newest and newest.origin else secrets.token_hex(6)
        return run_id, claims.claim_generation(root)

    run_id, generation = group.lead(claim, tuple[str, int])
    checkpoints = checked.checkpoints(settings.Settings(), url)
    return Seat(Run(run_id, os.getcwd(), generation, None, timeouts, checkpoints), attempt=0)
