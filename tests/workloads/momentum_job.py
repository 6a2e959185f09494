"""Noisy descent with momentum, at some microseconds a step. Its argument names a flaw."""

import sys
from pathlib import Path

import numpy as np
from script import note

import elaunch

(flaw,) = sys.argv[1:] or [None]
job = elaunch.init("jax")
noise = np.random.default_rng(None if flaw == "unseeded" else 0)
weights, momentum = np.ones(8), np.zeros(8)
state = {"weights": weights, "momentum": momentum, "noise": noise}
for name in str(flaw).split("+"):
    state.pop(name, None)
state = job.restore(state)
note("start", step=job.step)
for step in job.steps(10**9):
    if flaw == "raises" and step == 3:
        raise ValueError("a poisoned batch")
    momentum[:] = 0.9 * momentum + weights + noise.normal(size=8)
    weights -= 0.01 * momentum
    job.commit(state, loss=weights @ weights)
Path("result").write_text("the script's own")
