"""Builds a job, or only its checkpointer, in this process and without a launcher."""

import numpy as np

from elaunch.checkpoint import fencing
from elaunch.checkpoint.group import Group
from elaunch.checkpoint.storage import open_folder
from elaunch.config import parsing, settings
from elaunch.protocol.plan import RankContext, RunConfig
from elaunch.system.status_page import StatusPage
from elaunch.worker.checkpoints import Checkpointer
from elaunch.worker.job import Job
from elaunch.worker.link import AgentLink


def context_at(url, generation=None, attempt=0, resume="auto", experiment=None, **given):
    chosen = settings.Settings(checkpoint=settings.CheckpointSettings(**given))
    generation = generation or fencing.claim_generation(open_folder(url))
    limits = parsing.timeouts(chosen), parsing.checkpoint(chosen, str(url))
    return RankContext(RunConfig("id", "", generation, experiment, *limits, resume=resume), attempt)


def checkpoints_at(url, *arguments, **given):
    return Checkpointer(context_at(url, *arguments, **given), Group(), AgentLink(StatusPage()))


class Crash(Exception):
    pass


class CrashingJob(Job):
    """Stores the step `crash_at`, and fails right after that commit."""

    crash_at = None

    def commit(self, state, /, **metrics):
        super().commit(state, **metrics)
        if self.step == self.crash_at:
            raise Crash


def job_at(url, crash_at=None, group=None, **given):
    group = group or Group()
    generation = group.lead(lambda: fencing.claim_generation(open_folder(url)), int)
    context = context_at(url, generation, **{"every": crash_at or 10**6, **given})
    job = CrashingJob(context, group, "cpu", AgentLink(StatusPage()))
    job.crash_at = crash_at
    return job


def run_with_crashes(script, url, steps, group=None):
    """Run `script(job)` in a new launch after a crash at each of the steps."""
    for step in steps:
        try:
            script(job_at(url, step, group))
        except Crash:
            continue
        raise AssertionError(f"it did not crash at step {step}")
    return script(job_at(url, None, group))


def state_at(step, size=8):
    return {"step": step, "weights": np.full(size, step, np.int32)}


def store(checkpoints, *steps, size=8, **metrics):
    for step in steps:
        checkpoints.store(step, state_at(step, size), metrics, required=False)


def require_whole(state):
    assert (state["weights"] == state["step"]).all()
    return state["step"]
