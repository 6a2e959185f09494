"""The state of a torch module, under the names that it would have without its wrappers."""

import collections
import sys
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from elaunch.checkpoint import tree_nodes
from elaunch.checkpoint.containers import identity_of
from elaunch.checkpoint.plugins import Stateful
from elaunch.checkpoint.tree_nodes import LaidOutLike, ModuleBuffer
from elaunch.frameworks.torch import arrays
from elaunch.frameworks.torch.module_runtime import ModuleRuntime, owner_of

# A larger buffer that is not floating-point is almost always a quantized weight or a mask.
_MAX_INTEGER_BYTES_BY_RANK = 1 << 20


def stateful(module: nn.Module) -> Stateful:
    view = _ModuleState(module)
    return Stateful(
        view.state,
        view.load,
        view.template,
        strict=True,
        find_mismatch=view.find_mismatch,
        runtime=ModuleRuntime(module, lambda: view.parts),
        describe=view.describe,
    )


class _ModuleState:
    def __init__(self, module: nn.Module) -> None:
        self._module = module

    @cached_property
    def _live(self) -> dict[str, Any]:
        return self._module.state_dict()

    @cached_property
    def _modules(self) -> list[tuple[str, nn.Module]]:
        found = self._module.named_modules(remove_duplicate=False)
        return [(_as_in_state(f"{name}.") if name else "", part) for name, part in found]

    @cached_property
    def _wrappers(self) -> list[tuple[str, str]]:
        """Each wrapper's prefix in names and what it appends to that, outermost first."""
        parallel = (DistributedDataParallel, nn.DataParallel)
        return [
            (prefix, "module." if isinstance(part, parallel) else "_orig_mod.")
            for prefix, part in self._modules
            if isinstance(part, parallel) or "_orig_mod" in part._modules
        ]

    @cached_property
    def _names(self) -> dict[str, str]:
        """The state dict's keys, by their stored names."""
        return {self._unwrapped(name): name for name in self._live}

    @cached_property
    def parts(self) -> list[tuple[str, nn.Module]]:
        """Each submodule with its stored prefix. A wrapper comes before what it wraps."""
        return [(self._unwrapped(prefix), part) for prefix, part in self._modules]

    def _unwrapped(self, name: str) -> str:
        for prefix, added in reversed(self._wrappers):
            if name.startswith(prefix + added):
                name = prefix + name[len(prefix + added) :]
        return name

    def state(self) -> dict[str, Any]:
        state = {stored: self._live[name] for stored, name in self._names.items()}
        for name, by_rank in self._buffers():
            if name in state:
                state[name] = (
                    ModuleBuffer(state[name], by_rank) if by_rank is not None else state[name]
                )
        for stored, name in self._names.items():
            if nn.parameter.is_lazy(self._live[name]):
                state[stored] = LaidOutLike(None, self._live[name])
        return state

    def _buffers(self) -> Iterator[tuple[str, bool | None]]:
        """Yield each buffer's name, and whether to store it by rank. None: compare its replicas."""
        dist, fsdp = torch.distributed, sys.modules.get("torch.distributed.fsdp")
        alone = not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1)
        apart = tuple(
            prefix
            for prefix, part in self.parts
            if (isinstance(part, DistributedDataParallel) and not part.broadcast_buffers)
            or (fsdp is not None and isinstance(part, fsdp.FSDPModule))
        )
        in_ddp = tuple(p for p, part in self.parts if isinstance(part, DistributedDataParallel))
        for prefix, part in self.parts:
            for name, buffer in part._buffers.items():
                if alone or prefix.startswith(apart + in_ddp):
                    yield prefix + name, not alone and prefix.startswith(apart)
                else:
                    yield prefix + name, None if _is_constant(buffer) else True

    def template(self) -> dict[str, Any]:
        """It holds the parameters themselves, as an optimizer may need them for a new group."""
        own = {p + name: it for p, part in self.parts for name, it in part._parameters.items()}
        template = {}
        for stored, name in self._names.items():
            value = self._live[name]
            if own.get(stored) is not None and identity_of(own[stored]) == identity_of(value):
                value = own[stored]
            if name.endswith("_extra_state"):
                value = None
            elif _lacks_its_shape(value):
                value = LaidOutLike(None, value)
            template[stored] = value
        return template

    def describe(self) -> dict[str, str]:
        lazy = nn.modules.lazy.LazyModuleMixin
        return {prefix: part.extra_repr() for prefix, part in self.parts if isinstance(part, lazy)}

    def find_mismatch(self, stored: tree_nodes.Node, same_script: bool) -> str | None:
        """The same script's buffers may come and go, but its parameters may not."""
        if same_script:
            names = dict(tree_nodes.children(stored))
            for prefix, part in self.parts:
                for name in (prefix + each for each in part._parameters):
                    if name in self._names and name not in names:
                        return f"its parameter {name} was removed in training"
        return None

    def load(self, stored: dict[str, Any]) -> None:
        owners = dict(self.parts)
        for name in self._names.keys() - stored.keys():
            owner, key = owner_of(name, owners)
            owner._buffers[key] = None
        wrapped: Any = collections.OrderedDict()
        for name, value in stored.items():
            if name not in self._names:
                _add_buffer(name, value, owners)
                continue
            live = self._live[self._names[name]]
            if nn.parameter.is_lazy(live) and not torch.is_tensor(value):
                value = live
            elif arrays.is_array(value) and arrays.is_array(live):
                _take_shape(name, live, value, owners)
            wrapped[self._names[name]] = value
        wrapped._metadata = getattr(self._live, "_metadata", None)
        # Most tensors have been filled in place. This call runs the module's hooks and sets its
        # extra state.
        if len(wrapped) == len(stored):
            self._module.load_state_dict(wrapped)
        else:
            self._module.load_state_dict(wrapped, strict=False)


def _is_constant(buffer: Any) -> bool:
    if buffer is None or nn.parameter.is_lazy(buffer) or buffer.is_floating_point():
        return False
    return bool(buffer.numel() * buffer.element_size() > _MAX_INTEGER_BYTES_BY_RANK)


def _lacks_its_shape(value: Any) -> bool:
    """Lazy layers and observers take their shape from what they are given."""
    return nn.parameter.is_lazy(value) or (torch.is_tensor(value) and value.numel() == 0)


def _add_buffer(name: str, value: Any, owners: dict[str, nn.Module]) -> None:
    owner, key = owner_of(name, owners)
    vars(owner).pop(key, None)
    owner.register_buffer(key, value)


def _take_shape(name: str, live: Any, value: Any, owners: dict[str, nn.Module]) -> None:
    """Make room for a tensor whose shape or dtype changed in training."""
    if nn.parameter.is_lazy(live) or (live.shape, live.dtype) == (value.shape, value.dtype):
        return
    owner, key = owner_of(name, owners)
    tensor = getattr(owner, key, None)
    if arrays.is_dtensor(value) and key in owner._buffers:
        owner._buffers[key] = value
    elif torch.is_tensor(tensor) and not arrays.is_dtensor(tensor):
        tensor.data = value.to(tensor.device)  # An optimizer keeps its reference.


def _as_in_state(name: str) -> str:
    """Remove the wrappers that appear in module names but not in a state dict's keys."""
    return name.replace("_checkpoint_wrapped_module.", "").replace("_fsdp_wrapped_module.", "")
