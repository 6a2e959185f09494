"""A regression whose weights one step can wreck. Arguments: the framework, the steps, bad steps."""

import hashlib
import sys
import time

import numpy as np
from script import note, rank_fault

import elaunch

ROWS, BATCH, RATE = 256, 32, 0.05
framework, steps, *bad_steps = sys.argv[1:]
job = elaunch.init(framework)
data = np.random.default_rng(0).normal(size=(ROWS, 8)).astype(np.float32)


def batch_of(step):
    x = data[job.indices(step, ROWS, BATCH)]
    is_wrong = rank_fault(step) == "miscalculate" or str(step) in bad_steps
    time.sleep(0.002)
    return x, (x[:, :1] + 0.1 * x[:, 1:2] ** 2) * (1e6 if is_wrong else 1)


def with_torch():
    import torch

    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    state = job.restore({"model": model, "optimizer": optimizer})
    for step in job.steps(int(steps)):
        x, target = map(torch.from_numpy, batch_of(step))
        loss = (model(x) - target).square().mean()
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1e30)
        optimizer.step()
        job.commit(state, loss=loss, grad_norm=norm)
    return model.module.weight.detach().numpy()


def with_jax():
    import jax

    @jax.jit
    def train(weights, x, target):
        loss, gradient = jax.value_and_grad(lambda w: ((x @ w - target) ** 2).mean())(weights)
        return weights - RATE * gradient, loss

    weights = job.restore(jax.numpy.zeros((8, 1)))
    for step in job.steps(int(steps)):
        weights, loss = train(weights, *batch_of(step))
        job.commit(weights, loss=loss)
    return np.asarray(weights)


weights = with_torch() if framework == "torch" else with_jax()
note("end", digest=hashlib.sha256(weights.tobytes()).hexdigest(), size=float(abs(weights).max()))
