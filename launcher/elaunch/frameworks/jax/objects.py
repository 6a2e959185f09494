"""The checkpoint plugin for JAX: pytrees are containers, and NNX modules are stateful objects."""

import sys
from typing import Any

import jax

from elaunch.checkpoint.plugins import Parts, Plugin, Stateful, has_state_dict
from elaunch.frameworks.jax.kv_store import jax_kv_store


def _stateful(value: Any) -> Stateful | None:
    nnx = sys.modules.get("flax.nnx")
    # An NNX module is also a pytree, but only NNX's functions know which variables are shared.
    if nnx and isinstance(value, _base_class(nnx)) and not has_state_dict(value):
        return Stateful(lambda: nnx.state(value), lambda new: nnx.update(value, new), strict=True)
    return None


def _base_class(nnx: Any) -> Any:
    """Return the base of modules, optimizers and RNGs. In newer Flax it is `Pytree`."""
    return getattr(nnx, "Pytree", None) or nnx.Object


def _take_apart(value: Any) -> Parts | None:
    structure: Any
    leaves, structure = jax.tree_util.tree_flatten_with_path(value, lambda x: x is not value)
    if leaves and not leaves[0][0]:
        return None  # An empty path means that JAX does not know the class.
    children = {_plain_key(path[0]): child for path, child in leaves}
    if len(children) != len(leaves):
        children = {position: child for position, (_, child) in enumerate(leaves)}
    return Parts(children, lambda new: structure.unflatten([new[key] for key in children]))


def _plain_key(key: Any) -> Any:
    for attribute in ("name", "key", "idx"):
        if isinstance(plain := getattr(key, attribute, None), str | int):
            return plain
    return str(key)


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | jax.ShapeDtypeStruct)


PLUGIN = Plugin("jax", _is_array, jax_kv_store, _stateful, _take_apart)
