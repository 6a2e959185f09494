"""Commits a loss that is its step only if the step is kept, and waits until each is recorded.

POISON is the step at which the first attempt starts to commit wrong values and then turns to NaN.
"""

import math
import os
import time

import numpy as np
from script import FOLDER, rank_fault

import elaunch

job = elaunch.init("jax")
state = job.restore({"count": np.zeros(4)})
history = max(job.run_dir.glob("journal/*.history.jsonl"))
poison = math.inf if (FOLDER / "poisoned").exists() else int(os.environ.get("POISON", 1 << 30))
for step in job.steps(int(os.environ["STEPS"])):
    rank_fault(step, job)
    state["count"] += 1
    loss = step + 1 if step < poison else -1 if step == poison else math.nan
    if math.isnan(loss):
        (FOLDER / "poisoned").touch()
        state["count"] *= loss
    size = history.read_text().count('"Measured"')
    time.sleep(0.1)  # the least time between two samples
    job.commit(state, loss=loss, **({"top@1": 0.5} if step == 2 else {}))
    # On a busy machine the agent would otherwise merge two steps into one report.
    while history.read_text().count('"Measured"') == size:
        time.sleep(0.02)
