"""One all-reduce in JAX."""

import jax
import numpy as np

import elaunch
from elaunch.doctor import ranks

if __name__ == "__main__":
    job = elaunch.init("jax")
    firsts = [jax.local_devices(process_index=rank)[0] for rank in range(job.world_size)]
    mesh = jax.sharding.Mesh(np.array(firsts), "ranks")
    rows = jax.make_array_from_process_local_data(
        jax.NamedSharding(mesh, jax.P("ranks")),
        np.full((1, ranks.LENGTH), job.rank + 1, np.float32),
    )
    add = jax.jit(lambda each: each.sum(0), out_shardings=jax.NamedSharding(mesh, jax.P()))
    vector = np.asarray(add(rows))
    how = "by NCCL on two GPUs" if job.device.platform == "gpu" else "on the CPU"
    ranks.answer(job.rank, [vector.min(), vector.max()], f"summed a vector {how}")
