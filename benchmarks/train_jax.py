"""JAX ranks with their own checkpoint, for recovery.py. See training.py."""

import itertools
import os
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from training import EVERY, FOLDER, run


def main() -> None:
    env, file = os.environ, FOLDER / "own.npz"
    address = env.get("JAX_COORDINATOR_ADDRESS") or f"{env['MASTER_ADDR']}:{env['MASTER_PORT']}"
    rank = int(env["RANK"])
    jax.distributed.initialize(address, 2, rank, cluster_detection_method="deactivate")
    mesh = Mesh(np.array(jax.devices()), "data")
    fresh = {"weights": np.eye(32, dtype="f4") / 2, "step": 0}
    saved: Any = np.load(file) if file.exists() else fresh

    def spread(local: Any, *axes: str) -> Any:
        sharding = NamedSharding(mesh, PartitionSpec(*axes))
        return jax.make_array_from_process_local_data(sharding, local)

    @jax.jit
    def descend(weights: Any, rows: Any) -> Any:
        return weights - jax.grad(lambda w: ((jax.nn.tanh(rows @ w) - rows) ** 2).mean())(weights)

    weights = spread(saved["weights"])

    def train(step: int) -> None:
        nonlocal weights
        rows = np.random.default_rng([step, rank]).normal(size=(16, 32)).astype("f4")
        weights = descend(weights, spread(rows, "data")).block_until_ready()

    def save(step: int) -> None:
        if rank == 0 and step % int(EVERY) == 0:
            np.savez(FOLDER / "draft.npz", weights=weights.addressable_data(0), step=step)
            (FOLDER / "draft.npz").replace(file)

    run(rank, itertools.count(int(saved["step"])), train, save)


if __name__ == "__main__":
    main()
