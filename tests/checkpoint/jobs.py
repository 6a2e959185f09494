"""Builds a job's checkpointer without a running job."""

import numpy as np

from elaunch.checkpoint import fencing
from elaunch.checkpoint.group import Group
from elaunch.checkpoint.storage import open_folder
from elaunch.config import parsing, settings
from elaunch.protocol.plan import RankContext, RunConfig
from elaunch.system.status_page import StatusPage
from elaunch.worker.checkpoints import Checkpointer
from elaunch.worker.link import AgentLink


def checkpoints_at(url, generation=None, attempt=0, **given):
    chosen = settings.Settings(checkpoint=settings.CheckpointSettings(**given))
    generation = generation or fencing.claim_generation(open_folder(url))
    limits = parsing.timeouts(chosen), parsing.checkpoint(chosen, str(url))
    return Checkpointer(
        RankContext(RunConfig("id", "", generation, None, *limits), attempt),
        Group(),
        AgentLink(StatusPage()),
    )


def state_at(step, size=8):
    return {"step": step, "weights": np.full(size, step, np.int32)}


def store(checkpoints, *steps, size=8, **metrics):
    for step in steps:
        checkpoints.store(step, state_at(step, size), metrics, required=False)


def require_whole(state):
    assert (state["weights"] == state["step"]).all()
    return state["step"]
