"""Each serializer, with its default settings, on the arrays of its own framework."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import elaunch

State = dict[str, Any]


@dataclass(frozen=True)
class Contender:
    framework: str
    save: Callable[[State, Path], object]
    load: Callable[[State, Path], State]
    in_place: bool  # otherwise the loaded arrays are new state, and not counted as extra memory

    def make(self, arrays: int, length: int) -> State:
        """Random numbers, since Orbax compresses. Each array ends with its own number."""
        module = importlib.import_module(self.framework)
        convert = module.from_numpy if self.framework == "torch" else module.device_put
        random, state = np.random.default_rng(0), {}
        for number in range(arrays):
            values = random.random(length, np.float32)
            values[-1] = number
            state[f"layer{number}"] = convert(values)
        if self.framework == "jax":
            _ready(state)
        return state

    def overwrite_markers(self, state: State) -> None:
        if self.in_place:
            for tensor in state.values():
                tensor[-1] = -1

    def is_whole(self, state: Any, arrays: int) -> bool:
        return all(np.asarray(state[f"layer{number}"])[-1] == number for number in range(arrays))


def _ready(state: State) -> Any:
    import jax

    return jax.block_until_ready(state)


def _raw_save(state: State, path: Path) -> None:
    with path.open("wb", buffering=0) as file:
        for tensor in state.values():
            file.write(tensor.numpy())


def _raw_load(state: State, path: Path) -> State:
    with path.open("rb", buffering=0) as file:
        for tensor in state.values():
            file.readinto(tensor.numpy())
    return state


def _copy_into(state: State, loaded: State) -> State:
    """As `load_state_dict` would. It also makes a reader that only maps its file do the reading."""
    for name, tensor in state.items():
        tensor.copy_(loaded[name])
    return state


def _safetensors_save(state: State, path: Path) -> None:
    from safetensors.torch import save_file

    save_file(state, path)


def _safetensors_load(state: State, path: Path) -> State:
    from safetensors.torch import load_file

    return _copy_into(state, load_file(path))


def _torch_save(state: State, path: Path) -> None:
    import torch

    torch.save(state, path)


def _torch_load(state: State, path: Path) -> State:
    import torch

    return _copy_into(state, torch.load(path))


def _dcp_save(state: State, path: Path) -> None:
    from torch.distributed import checkpoint

    checkpoint.save(state, checkpoint_id=path, no_dist=True)


def _dcp_load(state: State, path: Path) -> State:
    from torch.distributed import checkpoint

    checkpoint.load(state, checkpoint_id=path, no_dist=True)
    return state


def _orbax_save(state: State, path: Path) -> None:
    import orbax.checkpoint

    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(path.absolute(), state)


def _orbax_load(state: State, path: Path) -> Any:
    import orbax.checkpoint

    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        return _ready(checkpointer.restore(path.absolute(), state))


def _flax_save(state: State, path: Path) -> None:
    from flax import serialization

    path.write_bytes(serialization.to_bytes(state))


def _flax_load(state: State, path: Path) -> Any:
    from flax import serialization

    return serialization.from_bytes(state, path.read_bytes())


CONTENDERS = {
    "raw write and read": Contender("torch", _raw_save, _raw_load, True),
    "elaunch, torch": Contender("torch", elaunch.save, lambda s, p: elaunch.load(p, s), True),
    "safetensors": Contender("torch", _safetensors_save, _safetensors_load, True),
    "torch.save": Contender("torch", _torch_save, _torch_load, True),
    "torch.distributed.checkpoint": Contender("torch", _dcp_save, _dcp_load, True),
    "elaunch, JAX": Contender("jax", elaunch.save, lambda s, p: _ready(elaunch.load(p, s)), False),
    "Orbax": Contender("jax", _orbax_save, _orbax_load, False),
    "Flax msgpack": Contender("jax", _flax_save, _flax_load, False),
}
