"""Inverse fourth roots of Shampoo's statistics. They are costly, so the devices split the work."""

import math
from collections import defaultdict
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from elaunch.recipes.common.jax_ranks import AXIS

DAMPING = 1e-6  # added to each eigenvalue, as a share of their sum
# An iteration multiplies a small eigenvalue by (5 / 4) ** 4, so DAMPING needs 16 to come near 1.
ITERATIONS = 22
TOLERANCE = 1e-3


def inverse_fourth_root(matrix: Array) -> Array:
    """(matrix + DAMPING * trace * I) ** (-1 / 4), or NaNs if the iteration does not converge.

    The coupled Newton iteration needs only matrix products, which are fast on accelerators. It
    keeps `rest` equal to root ** 4 @ the matrix, and drives `rest` to the identity.
    """
    identity, trace = jnp.eye(len(matrix)), jnp.trace(matrix)

    def improve(_: int, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        root, rest = pair
        factor = (5 * identity - rest) / 4
        squared = factor @ factor
        return root @ factor, squared @ squared @ rest

    with jax.default_matmul_precision("highest"):
        start = identity, matrix / trace + DAMPING * identity
        root, rest = jax.lax.fori_loop(0, ITERATIONS, improve, start)
    return jnp.where(jnp.all(jnp.abs(rest - identity) < TOLERANCE), root * trace**-0.25, jnp.nan)


def inverse_fourth_roots(mesh: Mesh, tree: Any) -> Any:
    """For a replicated tree of stacks of square matrices. Each device takes some of each size."""
    stacks, structure = jax.tree.flatten(tree)
    places_by_size = defaultdict(list)
    for place, stack in enumerate(stacks):
        places_by_size[stack.shape[-1]].append(place)
    roots: dict[int, Array] = {}
    for places in places_by_size.values():
        alike = [stacks[place] for place in places]
        together = _distributed_roots(mesh, jnp.concatenate(alike))
        roots |= zip(places, jax.lax.split(together, [len(each) for each in alike]), strict=True)
    return jax.tree.unflatten(structure, [roots[place] for place in range(len(stacks))])


def _distributed_roots(mesh: Mesh, matrices: Array) -> Array:
    each = math.ceil(len(matrices) / mesh.size)
    whole = PartitionSpec()

    @partial(jax.shard_map, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    def on_each_device(matrices: Array) -> Array:
        # Past the end, the last matrix is repeated. So no padding gets into the state.
        own = matrices.take(jax.lax.axis_index(AXIS) * each + jnp.arange(each), 0, mode="clip")
        roots: Array = jax.lax.all_gather(jax.vmap(inverse_fourth_root)(own), AXIS, tiled=True)
        return roots[: len(matrices)]

    return cast(Array, on_each_device(matrices))
