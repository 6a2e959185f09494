"""A replay: one step again, in a folder of its own. It only reads the run's checkpoints."""

import dataclasses
import os

import msgspec

from elaunch.checkpoint import step_folders
from elaunch.checkpoint.errors import CheckpointError
from elaunch.checkpoint.storage import open_folder
from elaunch.journal import status
from elaunch.launcher.request import Request
from elaunch.protocol import plan
from elaunch.protocol.errors import UsageError
from elaunch.system import run_folder


def replay_of(request: Request) -> Request:
    step, settings = request.run.replay, request.checkpoint
    assert step is not None
    try:
        stored = step_folders.committed_steps(open_folder(settings.url))
    except CheckpointError as error:
        raise UsageError(f"{error}. Check checkpoint.url, and your access to it") from None
    before = status.read(request.run.dir)
    failed_at = [incident.step for _, incident in before.incidents if incident.kind != "preempted"]
    # Otherwise the loop might end first, and what follows it would overwrite the run's results.
    if step not in failed_at and step >= max([before.step, *stored]):
        raise UsageError(
            f"run.replay={step}, but the run in {request.run.dir} never ran that step. Give the "
            "run's own command and one of its steps; only a job.steps loop can be replayed"
        )
    earlier = [each for each in stored if each <= step]
    if stored and not earlier and step:
        raise UsageError(
            f"run.replay={step}, but the oldest checkpoint in {settings.url} is of step "
            f"{stored[0]}; choose that step or a later one"
        )
    source = settings.start_from
    if earlier:
        source = f"{settings.url.rstrip('/')}/{step_folders.step_name(earlier[-1])}"
    run_dir = request.run.dir / "replays" / str(step)
    url = os.path.abspath(run_dir / run_folder.CHECKPOINTS)
    return dataclasses.replace(
        request,
        run=dataclasses.replace(request.run, dir=run_dir, resume="always"),
        restart=plan.RestartConfig(
            0, request.restart.reset_after, skipped=frozenset(before.skipped)
        ),
        checkpoint=msgspec.structs.replace(settings, url=url, start_from=source),
        snapshot=plan.SnapshotConfig(memory=0),
    )
