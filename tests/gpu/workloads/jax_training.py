"""JAX with sharded weights, momentum, a PRNG key and donated buffers.

With the argument `guarded` it runs under `jax.set_mesh` and `jax.transfer_guard("disallow")`.
"""

import contextlib
import hashlib
import os
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from script import note, rank_fault
from sharing import ON_GPU, copy_as_from_a_device, share_the_gpu

import elaunch

WIDTH = 256


def begin():
    weights = jax.random.normal(jax.random.key(0), (WIDTH, WIDTH)) / WIDTH
    return weights, jnp.zeros_like(weights), jax.random.key(1)


def advance(state):
    weights, momentum, key = state
    key, draw = jax.random.split(key)
    rows = jax.random.normal(draw, (16, WIDTH))
    loss, gradient = jax.value_and_grad(lambda w: ((rows @ w - rows) ** 2).mean())(weights)
    momentum = 0.9 * momentum + gradient
    return (weights - 0.1 * momentum, momentum, key), loss


def exhaust_memory():
    if not ON_GPU:
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1.00GiB.")
    kept = []
    while True:
        kept.append(jnp.ones(1 << 28, device=job.device).block_until_ready())


share_the_gpu()
copy_as_from_a_device("jax")
job = elaunch.init("jax")
assert job.device.platform == ("gpu" if ON_GPU else "cpu"), job.device
mesh = Mesh(np.array(jax.devices()), "ranks")
everywhere, by_rows = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in ([], ["ranks"]))
layout = (by_rows, by_rows, everywhere)
train = jax.jit(advance, out_shardings=(layout, everywhere), donate_argnums=0)
state = jax.jit(begin, out_shardings=layout)()

with contextlib.ExitStack() as contexts:
    if sys.argv[1:] == ["guarded"]:
        contexts.enter_context(jax.set_mesh(mesh))
        contexts.enter_context(jax.transfer_guard("disallow"))
    state = job.restore(state)
    for step in job.steps(int(os.environ["STEPS"])):
        if rank_fault(step) == "exhaust":
            exhaust_memory()
        state, loss = jax.block_until_ready(train(state))
        time.sleep(0.05)
        job.commit(state, loss=loss)

data = b"".join(np.asarray(each.addressable_data(0)).tobytes() for each in state[:2])
note("end", step=job.step, digest=hashlib.sha256(data).hexdigest())
