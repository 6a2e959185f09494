"""Data-parallel JAX. It never imports elaunch, and starts over in every attempt."""

import os
import sys
import time

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from script import RANK, note, rank_fault

rank_fault("start")
jax.distributed.initialize()
mesh = Mesh(np.array(jax.devices()), "ranks")
rate = 0.2 if os.environ.get("ODD_RANK") == str(RANK) else 0.1


def spread(local, *axes):
    return jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec(*axes)), local)


@jax.jit
def train(weights, batch):
    loss, gradient = jax.value_and_grad(lambda w: ((batch @ w - 1) ** 2).mean())(weights)
    return weights - rate * gradient, loss


weights = spread(np.zeros(8, np.float32))
for step in range(int(sys.argv[1]) or sys.maxsize):
    if rank_fault(step) == "evaluate":  # alone, for longer than the step's deadline
        for _ in range(int(os.environ["EVALUATIONS"])):
            jax.numpy.ones(3).sum()
            time.sleep(0.5)
    weights, loss = train(weights, spread(np.ones((4, 8), np.float32), "ranks"))
    rank_fault(f"{step}-backward")
    note("step", step=step, loss=float(loss))
    time.sleep(0.1 if os.environ.get("STRAGGLER") == str(RANK) else 0.01)
note("end")
