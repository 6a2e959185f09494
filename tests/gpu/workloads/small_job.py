"""Ten steps on whichever device elaunch gives it. Usage: small_job.py torch|jax [MODULE...]"""

import importlib
import sys
import time

from script import note, rank_fault
from sharing import hide_the_gpu

import elaunch

FRAMEWORK, *LIBRARIES = sys.argv[1:]

note("start", warm=FRAMEWORK in sys.modules)
if rank_fault("start") == "no-cuda":
    hide_the_gpu()
for name in (FRAMEWORK, *LIBRARIES):
    importlib.import_module(name)
job = elaunch.init(FRAMEWORK)
arrays = importlib.import_module("torch" if FRAMEWORK == "torch" else "jax.numpy")
state = {"count": arrays.zeros(8, device=job.device)}
note("joined", on_gpu="cuda" in str(state["count"].device).lower())
state = job.restore(state)
for step in job.steps(10):
    rank_fault(step)
    state = {"count": state["count"] + 1}
    time.sleep(0.05)
    job.commit(state)
assert float(state["count"][0]) == 10
