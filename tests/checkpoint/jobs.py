"""A job's checkpoints with no job around them."""

import numpy as np

from elaunch.checkpoint import claims
from elaunch.checkpoint.group import Group
from elaunch.checkpoint.storage import open_folder
from elaunch.config import checked, settings
from elaunch.plan import Run, Seat
from elaunch.status_page import Page
from elaunch.worker.checkpoints import Checkpoints
from elaunch.worker.link import Link


def checkpoints_at(url, generation=None, attempt=0, **given):
    chosen = settings.Settings(checkpoint=settings.CheckpointSettings(**given))
    generation = generation or claims.claim_generation(open_folder(url))
    limits = checked.timeouts(chosen), checked.checkpoints(chosen, str(url))
    return Checkpoints(
        Seat(Run("id", "", generation, None, *limits), attempt), Group(), Link(Page())
    )


def state_at(step, size=8):
    return {"step": step, "weights": np.full(size, step, np.int32)}


def store(checkpoints, *steps, size=8, **metrics):
    for step in steps:
        checkpoints.store(step, state_at(step, size), metrics, insist=False)


def require_whole(state):
    assert (state["weights"] == state["step"]).all()
    return state["step"]
