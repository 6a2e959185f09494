"""Data parallelism in JAX, with any number of ranks and of devices for each.

Use these after `elaunch.init("jax")`. All ranks must make the same calls in the same order.
"""

import math
from collections import Counter
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import ArrayLike, NDArray

AXIS = "devices"
COPIES, SHARDS = "copies", "shards"  # the axes of a `shard_mesh`

Tree = TypeVar("Tree")


def device_mesh() -> Mesh:
    """Every device of every rank along the one axis `AXIS`, process by process.

    On TPUs, JAX numbers the processes by the slice's topology, which may differ from rank order.
    """
    devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    return Mesh(np.array(devices), (AXIS,))


def shard_mesh(mesh: Mesh, length: int) -> Mesh:
    """The same devices as `COPIES` by `SHARDS`, for splitting an axis of this length.

    JAX has no uneven shards. If the device count does not divide the length, the devices form
    groups of a size that does, and each group holds a copy.
    """
    return Mesh(mesh.devices.reshape(-1, math.gcd(mesh.size, length)), (COPIES, SHARDS))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def by_rows(mesh: Mesh) -> NamedSharding:
    """The first dimension is split over the devices, whose number must divide it."""
    return NamedSharding(mesh, PartitionSpec(AXIS))


def global_batch(mesh: Mesh, share: Tree, batch_size: int) -> tuple[Tree, jax.Array]:
    """One batch split `by_rows`, from each rank's share of it, and a weight for each row.

    `share` is a tree of NumPy arrays with at most ceil(batch_size / ranks) rows, as `job.indices`
    and `job.shard` give them. It may be empty. It is padded with rows of zeros, so that the shapes
    depend only on `batch_size` and the mesh. Padding has weight 0 and real rows have weight 1.
    So the mean loss at any world size is `(losses * weights).sum() / batch_size`, provided that
    the loss of a row of zeros is finite.
    """
    devices_of_rank = Counter(device.process_index for device in mesh.devices.flat)
    longest_share = math.ceil(batch_size / len(devices_of_rank))
    rows_per_device = math.ceil(longest_share / min(devices_of_rank.values()))

    def place(rows: NDArray[Any]) -> jax.Array:
        padded = np.zeros((rows_per_device * len(mesh.local_devices), *rows.shape[1:]), rows.dtype)
        padded[: len(rows)] = rows
        shape = (rows_per_device * mesh.size, *rows.shape[1:])
        placed: jax.Array = jax.make_array_from_process_local_data(by_rows(mesh), padded, shape)
        return placed

    real_rows = len(jax.tree.leaves(share)[0])
    return jax.tree.map(place, share), place(np.ones(real_rows, np.float32))


def own_rows(array: jax.Array) -> NDArray[Any]:
    """This rank's rows of an array split `by_rows`: its share first, then the padding."""
    shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start or 0)
    return np.concatenate([np.asarray(shard.data) for shard in shards])


def gather_over_ranks(values: ArrayLike) -> NDArray[Any]:
    """Each rank's host values, of one shape and type, stacked in the order of `device_mesh`."""
    values = np.asarray(values)
    # As bytes, because JAX would truncate 64-bit numbers to 32 bits.
    gathered = multihost_utils.process_allgather(np.frombuffer(values.tobytes(), np.uint8))
    return np.frombuffer(gathered.tobytes(), values.dtype).reshape(-1, *values.shape)


def sum_over_ranks(values: ArrayLike) -> NDArray[Any]:
    """The sum of each rank's host values, with the same bits on all ranks."""
    return np.asarray(gather_over_ranks(values).sum(axis=0))
