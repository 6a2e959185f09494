"""An unchanged JAX script on two ranks. Usage: jax_script.py late|sync-point"""

import os
import sys
import time
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from script import RANK, note
from sharing import ON_GPU, share_the_gpu

LATE = 45

share_the_gpu()
jax.distributed.initialize()
assert jax.default_backend() == ("gpu" if ON_GPU else "cpu")
mesh = Mesh(np.array(jax.devices()), "ranks")
everywhere, by_rank = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in ([], ["ranks"]))
values = jax.make_array_from_process_local_data(by_rank, np.array([RANK + 1.0], np.float32))
add_up = jax.jit(lambda each: each.sum(), out_shardings=everywhere).lower(values).compile()

if sys.argv[1] == "late":
    if not ON_GPU:  # jaxlib gives gloo a fixed 30 s to connect, with no flag for it
        add_up(values).block_until_ready()
    if RANK == 0:
        Path("ready").touch()
    else:
        while not Path("ready").exists():
            time.sleep(0.1)
        time.sleep(LATE)
    began = time.monotonic()
    total = float(add_up(values).addressable_data(0))
    note("end", total=total, waited=time.monotonic() - began, flags=os.environ.get("XLA_FLAGS", ""))
else:
    reached = []
    for step in range(3):
        add_up(values).block_until_ready()
        reached.append(multihost_utils.reached_preemption_sync_point(step))
    note("end", reached=reached)
