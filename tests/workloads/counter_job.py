"""The API with the least there is to it: ranks that count, and never wait for each other."""

import os
import sys
import time

import numpy as np
from script import note, rank_fault

import elaunch

job = elaunch.init("jax")
size = int(os.environ.get("SIZE", "4"))
state = job.restore({"count": np.full(size, job.rank if os.environ.get("DIFFER") else 0)})
for step in job.steps(int(sys.argv[1]) or None):
    rank_fault(step, job)
    state["count"] += 1
    time.sleep(0.01 * (1 + job.rank))  # the work, which takes each rank another time
    note("step", step=step)
    if step % int(os.environ.get("COMMIT_EVERY", "1")) == 0:
        job.commit(state, loss=1 / (1 + step))
note("end", step=job.step)
