"""A replay: one step again, in a folder of its own. It only reads the run's checkpoints."""

import dataclasses
import os

import msgspec

from elaunch import plan
from elaunch.checkpoint import series
from elaunch.checkpoint.errors import CheckpointError
from elaunch.checkpoint.storage import open_folder
from elaunch.errors import UsageError
from elaunch.launcher.request import Request


def replay_of(request: Request) -> Request:
    step, settings = request.replay, request.checkpoints
    assert step is not None
    try:
        stored = series.committed_steps(open_folder(settings.url))
    except CheckpointError as error:
        raise UsageError(f"{error}. Check checkpoint.url, and your access to it") from None
    earlier = [each for each in stored if each <= step]
    if stored and not earlier and step:
        raise UsageError(
            f"run.replay={step}, but the oldest checkpoint in {settings.url} is of step "
            f"{stored[0]}; choose that step or a later one"
        )
    source = settings.start_from
    if earlier:
        source = f"{settings.url.rstrip('/')}/{series.step_name(earlier[-1])}"
    run_dir = request.run_dir / "replays" / str(step)
    url = os.path.abspath(run_dir / "checkpoints")
    return dataclasses.replace(
        request,
        run_dir=run_dir,
        resume="always",
        restarts=plan.Restarts(0, request.restarts.reset_after),
        checkpoints=msgspec.structs.replace(settings, url=url, start_from=source),
    )
