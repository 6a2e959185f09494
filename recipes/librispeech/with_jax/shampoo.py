"""Blocked Shampoo with grafting, as an optax transformation.

A weight's gradient is read as a matrix and cut into blocks. Each block G becomes
L ** (-1/4) @ G @ R ** (-1/4), where L and R are running means of G @ G.T and G.T @ G. That gives
the step's direction, and another optimizer, the graft, gives its length. Vectors take the graft's
step as it is, and so do all weights until the first roots are computed.

The state is replicated, and no shape in it depends on the mesh, so it resumes on any mesh.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh

from .inverse_roots import inverse_fourth_roots


class Sides(NamedTuple):
    """A square matrix for each side of each block of one weight."""

    left: Array  # (blocks, rows, rows)
    right: Array  # (blocks, columns, columns)


class ShampooState(NamedTuple):
    steps: Array
    statistics: Any  # the weights' tree, with Sides for each matrix and None for each vector
    roots: Any  # likewise
    graft: Any


def scale_by_shampoo(
    mesh: Mesh,
    graft: optax.GradientTransformation,
    block_size: int,
    decay: float,
    roots_every: int = 20,
) -> optax.GradientTransformation:
    def identities(weight: Array) -> Sides | None:
        if weight.ndim < 2:
            return None
        count, *sides = to_blocks(weight, block_size).shape
        return Sides(*(jnp.tile(jnp.eye(side), (count, 1, 1)) for side in sides))

    def init(weights: Any) -> ShampooState:
        roots = jax.tree.map(identities, weights)
        statistics = jax.tree.map(jnp.zeros_like, roots)
        return ShampooState(jnp.zeros((), jnp.int32), statistics, roots, graft.init(weights))

    def observe(gradient: Array, statistics: Sides | None) -> Sides | None:
        if statistics is None:
            return None
        blocks = to_blocks(gradient, block_size)
        return Sides(
            decay * statistics.left + (1 - decay) * (blocks @ blocks.mT),
            decay * statistics.right + (1 - decay) * (blocks.mT @ blocks),
        )

    def refresh(statistics: Any, roots: Any) -> Any:
        # A block keeps its last root if none can be computed, such as before its first gradient.
        fresh = inverse_fourth_roots(mesh, statistics)
        return jax.tree.map(lambda new, old: jnp.where(jnp.isnan(new), old, new), fresh, roots)

    def update(gradients: Any, state: ShampooState, weights: Any = None) -> tuple[Any, Any]:
        steps = state.steps + 1
        grafted, graft_state = graft.update(gradients, state.graft, weights)
        with jax.default_matmul_precision("highest"):  # a GPU's default error exceeds DAMPING
            statistics = jax.tree.map(observe, gradients, state.statistics)
        due = steps % roots_every == 0
        roots = jax.lax.cond(due, refresh, lambda _, roots: roots, statistics, state.roots)

        def precondition(gradient: Array, roots: Sides | None, graft_step: Array) -> Array:
            if roots is None:
                return graft_step
            blocks = roots.left @ to_blocks(gradient, block_size) @ roots.right
            direction = from_blocks(blocks, gradient.shape)
            length = jnp.linalg.norm(graft_step) / (jnp.linalg.norm(direction) + 1e-25)
            return jnp.where(steps < roots_every, graft_step, direction * length)

        updates = jax.tree.map(precondition, gradients, roots, grafted)
        return updates, ShampooState(steps, statistics, roots, graft_state)

    return optax.GradientTransformation(init, update)


def to_blocks(array: Array, block_size: int) -> Array:
    """Equal blocks of at most `block_size` a side, stacked. The last axis gives the columns."""
    matrix = array.reshape(-1, array.shape[-1])
    down, across = (math.ceil(side / block_size) for side in matrix.shape)
    matrix = jnp.pad(matrix, ((0, -matrix.shape[0] % down), (0, -matrix.shape[1] % across)))
    grid = matrix.reshape(down, len(matrix) // down, across, -1).swapaxes(1, 2)
    return grid.reshape(-1, *grid.shape[2:])


def from_blocks(blocks: Array, shape: tuple[int, ...]) -> Array:
    _, rows, columns = blocks.shape
    across = math.ceil(shape[-1] / columns)
    matrix = blocks.reshape(-1, across, rows, columns).swapaxes(1, 2).reshape(-1, across * columns)
    return matrix[: math.prod(shape[:-1]), : shape[-1]].reshape(shape)
