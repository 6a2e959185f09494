"""Commits metrics that tell which attempt ran each step."""

import os

import numpy as np
from script import ATTEMPT, rank_fault

import elaunch

job = elaunch.init("jax")
state = job.restore({"count": np.zeros(4)})
for step in job.steps(int(os.environ["STEPS"])):
    if rank_fault(step, job) == "tell":
        raise ConnectionError(f"cannot reach {os.environ['HOOK']}")
    state["count"] += 1
    # Rare metrics are never sampled away.
    rare = {(0, 2): {"kept": 1}, (0, 7): {"undone": 1}}.get((ATTEMPT, step), {})
    job.commit(state, attempt=ATTEMPT, **rare)
