"""The checkpoint plugin for JAX: pytrees are containers, and NNX modules are stateful objects."""

import sys
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import jax

from elaunch.checkpoint.plugins import Deferred, Parts, Plugin, Stateful, has_state_dict
from elaunch.checkpoint.tree_nodes import ModuleBuffer
from elaunch.frameworks.jax.kv_store import jax_kv_store

_MODES = ("deterministic", "use_running_average")


def _stateful(value: Any) -> Stateful | None:
    nnx = sys.modules.get("flax.nnx")
    # An NNX module is also a pytree, but only NNX's functions know which variables are shared.
    if nnx and isinstance(value, _base_class(nnx)) and not has_state_dict(value):
        load, modes = partial(nnx.update, value), _NnxModes(nnx, value)
        return Stateful(partial(nnx.state, value), load, strict=True, runtime=modes)
    return None


class _NnxModes:
    """Implements `plugins.Runtime` for the attributes that NNX's `train` and `eval` set."""

    def __init__(self, nnx: Any, root: Any) -> None:
        self._nnx, self._root = nnx, root

    def _modes(self) -> Iterator[tuple[Any, str]]:
        for _, part in self._nnx.iter_graph(self._root):
            for name in _MODES if isinstance(part, self._nnx.Module) else ():
                if isinstance(getattr(part, name, None), bool):
                    yield part, name

    def begin(self) -> None:
        pass

    def state(self, seen: set[int]) -> dict[str, Any]:
        flags = "".join(str(int(getattr(part, name))) for part, name in self._modes())
        return {"modes": ModuleBuffer(flags, by_rank=True)}

    def template(self) -> dict[str, Any]:
        return {"modes": None}

    def load(self, state: dict[str, Any]) -> Deferred:
        def finish() -> None:
            if len(modes := [*self._modes()]) == len(state["modes"]):
                for (part, name), flag in zip(modes, state["modes"], strict=True):
                    setattr(part, name, flag == "1")

        return finish

    def problems(self) -> Iterable[str]:
        return ()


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
