"""The decoder fully sharded in JAX: each device keeps some columns of each weight.

The collectives are written out under `shard_map`. Otherwise the compiler may choose to
move the activations instead of the weights.
"""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from elaunch.recipes.common import jax_ranks
from elaunch.recipes.common.jax_ranks import COPIES, SHARDS

from ..batches import Pass
from ..settings import Settings
from ..weights import Shape, initial_value
from . import model
from .model import Layer, Weights

AXES = (COPIES, SHARDS)


class ShardedDecoder:
    """Holds the layout and the compiled programs; the weights are passed in."""

    def __init__(self, settings: Settings, devices: Mesh) -> None:
        self._size, self._seed, self._devices = settings.resolved_size(), settings.seed, devices
        platform = devices.devices.flat[0].platform
        self._dtype = jnp.bfloat16 if settings.uses_bfloat16(platform != "cpu") else jnp.float32
        self.mesh = jax_ranks.shard_mesh(devices, self._size.width)
        self._loss = jax.jit(self._pass_loss)
        self._loss_and_gradients = jax.jit(jax.value_and_grad(self._pass_loss))

    def sharding(self, array: Any) -> NamedSharding:
        """For a weight or anything of its shape. Scalars are replicated."""
        axes = [*[None] * (array.ndim - 1), SHARDS] if array.ndim else []
        return NamedSharding(self.mesh, PartitionSpec(*axes))

    def initial_weights(self) -> Weights:
        def make(part: str, name: str, shape: Shape) -> Any:
            value = functools.partial(initial_value, shape=shape, size=self._size, seed=self._seed)
            if part == "blocks":
                whole = np.stack([value(f"blocks.{n}.{name}") for n in range(self._size.layers)])
            else:
                whole = value(name)
            return jax.make_array_from_process_local_data(self.sharding(whole), whole, whole.shape)

        return {
            part: {name: make(part, name, shape) for name, shape in shapes.items()}
            for part, shapes in model.shapes(self._size).items()
        }

    def loss_and_gradients(self, weights: Weights, passes: Iterable[Pass]) -> tuple[Any, Weights]:
        """The mean loss over all ranks, and its gradients, which are sharded like the weights."""
        each = (self._loss_and_gradients(weights, *self._place(one)) for one in passes)
        loss, gradients = functools.reduce(_add, each)
        return loss, gradients

    def held_out_loss(self, weights: Weights, passes: Iterable[Pass]) -> float:
        return sum(float(self._loss(weights, *self._place(one))) for one in passes)

    def _place(self, one: Pass) -> tuple[Any, Any]:
        placed, _ = jax_ranks.global_batch(self._devices, one, len(one[0]) * jax.process_count())
        return placed

    def _pass_loss(self, weights: Weights, windows: jax.Array, row_weights: jax.Array) -> Any:
        def on_each_device(shards: Weights, windows: jax.Array, row_weights: jax.Array) -> Any:
            # In the backward pass, this sums the copies' gradients while they are still sharded.
            shards = _varying(shards, COPIES)
            losses = model.losses(shards, windows, self._size.heads, self._gather)
            return jax.lax.psum((losses * row_weights).sum(), AXES)

        columns = jax.tree.map(lambda weight: self.sharding(weight).spec, weights)
        rows = PartitionSpec(AXES)
        return jax.shard_map(
            on_each_device,
            mesh=self.mesh,
            in_specs=(columns, rows, rows),
            out_specs=PartitionSpec(),
        )(weights, windows, row_weights)

    def _gather(self, shards: Layer) -> Layer:
        """One all-gather for the layer, and in the backward pass one reduce-scatter in float32."""
        flat, unflatten = ravel_pytree(shards)
        by_device = jax.vmap(unflatten)(jax.lax.all_gather(flat, SHARDS))
        whole = {
            name: jnp.moveaxis(pieces, 0, -2).reshape(*pieces.shape[1:-1], -1)
            for name, pieces in by_device.items()
        }
        # The gradient of the token lookup is a long sum, for which bf16 is too imprecise.
        return {n: w if n == "tokens.weight" else w.astype(self._dtype) for n, w in whole.items()}


def _varying(tree: Any, axis: str) -> Any:
    lax: Any = jax.lax  # `pcast` has replaced `pvary`
    return lax.pcast(tree, axis, to="varying") if hasattr(lax, "pcast") else lax.pvary(tree, axis)


@functools.partial(jax.jit, donate_argnums=0)
def _add(total: Any, more: Any) -> Any:
    return jax.tree.map(jnp.add, total, more)
