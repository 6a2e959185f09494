"""The embedding table, split by rows over the devices, and its row-wise Adagrad.

The table is never differentiated. A step looks up its vectors, takes the gradient for those alone,
and updates their rows in place, so its cost depends on the batch and not on the table.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from elaunch.recipes.common.jax_ranks import COPIES, SHARDS, shard_mesh

# JAX splits an array only evenly, and a checkpoint's shapes cannot depend on the world size. So the
# table is padded to a multiple of this, which most numbers of devices divide.
_ROW_MULTIPLE = 2**7 * 3**2 * 5 * 7
_EPSILON = 1e-8

_TABLE, _BATCH = PartitionSpec(SHARDS), PartitionSpec((COPIES, SHARDS))


class Table(NamedTuple):
    vectors: jax.Array  # [rows, width]
    squares: jax.Array  # [rows]: the sum over steps of each row's mean squared gradient


def shard_count(mesh: Mesh, rows: int) -> int:
    """The largest factor of the device count that divides the padded number of rows."""
    return int(_grid(mesh, rows).shape[SHARDS])


def sharding(mesh: Mesh, rows: int) -> NamedSharding:
    return NamedSharding(_grid(mesh, rows), _TABLE)


def create(rows: int, width: int, key: jax.Array) -> Table:
    """Uniform in ±0.05, and the same however it is split.

    Each value is a hash of its position. `jax.random` on a CPU would need several times the
    table's memory.
    """
    shape = (_padded(rows), width)
    row, column = (lax.broadcasted_iota(jnp.uint32, shape, axis) for axis in (0, 1))
    bits = row * width + column + jax.random.bits(key, dtype=jnp.uint32)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):  # MurmurHash3's finaliser
        bits = (bits ^ bits >> shift) * jnp.uint32(factor)
    centred = (bits >> 8).astype(jnp.float32) - 2**23
    return Table(centred * (0.05 / 2**23), jnp.zeros(shape[0]))


def look_up(mesh: Mesh, table: Table, ids: jax.Array) -> jax.Array:
    """The vectors of `ids`, split over the devices in the same way as `ids`."""
    grid = _grid(mesh, len(table.vectors))

    @partial(jax.shard_map, mesh=grid, in_specs=(_TABLE, _BATCH), out_specs=_BATCH)
    def on_each_device(vectors: jax.Array, ids: jax.Array) -> jax.Array:
        rows = _own_rows(lax.all_gather(ids, SHARDS, tiled=True), len(vectors))
        found = vectors.at[rows].get(mode="fill", fill_value=0)
        return lax.psum_scatter(found, SHARDS, tiled=True)  # type: ignore[no-any-return]

    embedded: jax.Array = on_each_device(table.vectors, ids)
    return embedded


def update(mesh: Mesh, table: Table, ids: jax.Array, gradients: jax.Array, rate: float) -> Table:
    """Apply the gradients of `look_up`'s result. Gradients for the same row are summed first."""
    grid = _grid(mesh, len(table.vectors))
    specs = (_TABLE, _BATCH, _BATCH)

    @partial(jax.shard_map, mesh=grid, in_specs=specs, out_specs=_TABLE, check_vma=False)
    def on_each_device(shard: Table, ids: jax.Array, gradients: jax.Array) -> Table:
        ids, gradients = lax.all_gather((ids.ravel(), gradients), grid.axis_names, tiled=True)
        past_end = len(shard.vectors)
        rows, places = jnp.unique(
            _own_rows(ids, past_end), return_inverse=True, size=len(ids), fill_value=past_end
        )
        sums = jax.ops.segment_sum(gradients.reshape(len(ids), -1), places, len(ids))
        if grid.shape[COPIES] > 1:
            sums = lax.pmax(sums, COPIES)  # a GPU adds in any order, and copies must not drift

        squares = shard.squares.at[rows].add(jnp.mean(sums**2, axis=1), mode="drop")
        scales = rate / (jnp.sqrt(squares.at[rows].get(mode="clip")) + _EPSILON)
        return Table(shard.vectors.at[rows].add(-scales[:, None] * sums, mode="drop"), squares)

    return Table(*on_each_device(table, ids, gradients))


def _own_rows(ids: jax.Array, shard_rows: int) -> jax.Array:
    """Each id's row in this device's shard, or `shard_rows` for an id in another shard."""
    rows = ids - lax.axis_index(SHARDS) * shard_rows
    return jnp.where((rows >= 0) & (rows < shard_rows), rows, shard_rows)


def _grid(mesh: Mesh, rows: int) -> Mesh:
    return shard_mesh(mesh, _padded(rows))


def _padded(rows: int) -> int:
    return math.ceil(rows / _ROW_MULTIPLE) * _ROW_MULTIPLE
