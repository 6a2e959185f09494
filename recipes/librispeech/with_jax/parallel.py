"""Run a function on each device's rows of a batch, and add up the results."""

from collections.abc import Callable
from typing import Any

import jax
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, PartitionSpec

from elaunch.recipes.common.jax_ranks import AXIS


def summed_over_devices(mesh: Mesh, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` takes the weights, the step, a batch and its row weights, and returns a tree."""

    def on_each_device(*arguments: Any) -> Any:
        # Sum one flat vector. Otherwise XLA on CPUs sends each weight's gradient separately.
        vector, to_tree = ravel_pytree(function(*arguments))
        return to_tree(jax.lax.psum(vector, AXIS))

    whole, rows = PartitionSpec(), PartitionSpec(AXIS)
    layout = (whole, whole, rows, rows)
    return jax.shard_map(
        on_each_device, mesh=mesh, in_specs=layout, out_specs=whole, check_vma=False
    )
