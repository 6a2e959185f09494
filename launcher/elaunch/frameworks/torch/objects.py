"""The checkpoint plugin for torch: modules, optimizers, generators, dtypes and devices."""

import functools
import sys
from typing import Any, cast

import torch
from torch import nn

from elaunch.checkpoint import tree_nodes
from elaunch.checkpoint.plugins import Parts, Plugin, Stateful
from elaunch.frameworks.torch import arrays, composite, gradients, modules, optimizers, schedulers
from elaunch.frameworks.torch.deepspeed import objects as deepspeed_objects
from elaunch.frameworks.torch.kv_store import torch_kv_store
from elaunch.frameworks.torch.snapshot_copier import TorchCopier


def _accelerate() -> Any:
    """Return the support for Accelerate, if the script has imported that."""
    return "accelerate.accelerator" in sys.modules and _import_accelerate()


@functools.cache
def _import_accelerate() -> Any:
    from elaunch.frameworks.torch.accelerate import objects

    return objects


def _stateful(value: Any) -> Stateful | None:
    if handle := deepspeed_objects.stateful(value):
        return handle
    if accelerate := _accelerate():
        if handle := cast(Stateful | None, accelerate.stateful(value)):
            return handle
        value = accelerate.unwrap_scheduler(value)
    match value:
        case nn.Module():
            return modules.stateful(value)
        case torch.optim.Optimizer():
            return optimizers.stateful(value)
        case torch.optim.lr_scheduler.LRScheduler():
            return schedulers.stateful(value)
        case torch.Generator():
            return Stateful(value.get_state, value.set_state)
        case torch.amp.GradScaler() if value.is_enabled():
            gradients.note_scaler(value)
    return None


def _take_apart(value: Any) -> Parts | None:
    accelerate = _accelerate()
    return (accelerate and accelerate.take_apart(value)) or composite.take_apart(value)


def _encode(value: Any) -> tree_nodes.ValueNode | None:
    if isinstance(value, torch.dtype):
        return tree_nodes.ValueNode("torch.dtype", str(value).removeprefix("torch."))
    return (
        tree_nodes.ValueNode("torch.device", str(value))
        if isinstance(value, torch.device)
        else None
    )


def _dtype(name: str) -> torch.dtype:
    # getattr would import some of torch's submodules by name.
    dtype = vars(torch)[name]
    if not isinstance(dtype, torch.dtype):
        raise ValueError(name)
    return dtype


PLUGIN = Plugin(
    "torch",
    arrays.is_array,
    torch_kv_store,
    _stateful,
    _take_apart,
    composite.BUILDERS,
    encode=_encode,
    decoders={"torch.dtype": _dtype, "torch.device": torch.device},
    copier=TorchCopier,
)
