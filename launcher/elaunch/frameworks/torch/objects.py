"""The checkpoint plugin for torch: modules, optimizers, generators, dtypes and devices."""

import collections
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from elaunch.checkpoint import tree_nodes
from elaunch.checkpoint.plugins import Plugin, Stateful
from elaunch.checkpoint.tree_nodes import LaidOutLike, ModuleBuffer
from elaunch.frameworks.torch.kv_store import torch_kv_store
from elaunch.frameworks.torch.snapshot_copier import TorchCopier

_Parts = list[tuple[str, nn.Module]]


def _stateful(value: Any) -> Stateful | None:
    match value:
        case nn.Module():
            return _module(value)
        case torch.optim.Optimizer():
            return _optimizer(value)
        case torch.Generator():
            return Stateful(value.get_state, value.set_state)
    return None


def _module(module: nn.Module) -> Stateful:
    live = module.state_dict()
    parts = list(module.named_modules(remove_duplicate=False))
    wrappers = list(_wrapper_prefixes(parts))
    names = {_unwrapped(name, wrappers): name for name in live}

    def state() -> dict[str, Any]:
        buffers = {
            _as_in_state(f"{prefix}.{name}" if prefix else name)
            for prefix, part in parts
            for name in part._buffers
        }
        by_rank = bool(buffers) and _keeps_buffers_apart(parts)
        return {
            stored: ModuleBuffer(live[name], by_rank) if name in buffers else live[name]
            for stored, name in names.items()
        }

    def load(stored: dict[str, Any]) -> None:
        wrapped: Any = collections.OrderedDict((names[name], stored[name]) for name in stored)
        wrapped._metadata = getattr(live, "_metadata", None)
        # Most tensors have been filled in place. This call runs the module's hooks and sets its
        # extra state.
        module.load_state_dict(wrapped)

    def template() -> dict[str, Any]:
        return {
            stored: live[name] if _has_its_shape(name, live[name]) else None
            for stored, name in names.items()
        }

    return Stateful(state, load, template, strict=True)


def _has_its_shape(name: str, value: Any) -> bool:
    """Lazy layers, observers and extra state take their shape from what they are given."""
    if name.endswith("_extra_state") or nn.parameter.is_lazy(value):
        return False
    return not torch.is_tensor(value) or value.numel() > 0


def _wrapper_prefixes(parts: _Parts) -> Iterator[tuple[str, str]]:
    """Yield each wrapper's prefix in names and what it appends to that, outermost first."""
    for name, child in parts:
        is_parallel = isinstance(child, (nn.parallel.DistributedDataParallel, nn.DataParallel))
        if is_parallel or "_orig_mod" in child._modules:
            prefix = _as_in_state(f"{name}.") if name else ""
            yield prefix, "module." if is_parallel else "_orig_mod."


def _as_in_state(name: str) -> str:
    """Remove the wrappers that appear in module names but not in a state dict's keys."""
    return name.replace("_checkpoint_wrapped_module.", "").replace("_fsdp_wrapped_module.", "")


def _unwrapped(name: str, wrappers: list[tuple[str, str]]) -> str:
    for prefix, added in reversed(wrappers):
        if name.startswith(prefix + added):
            name = prefix + name[len(prefix + added) :]
    return name


def _keeps_buffers_apart(parts: _Parts) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return any(
        (isinstance(child, nn.parallel.DistributedDataParallel) and not child.broadcast_buffers)
        or (fsdp is not None and isinstance(child, fsdp.FSDPModule))
        for _, child in parts
    )


def _optimizer(optimizer: torch.optim.Optimizer) -> Stateful:
    parameters = [tensor for group in optimizer.param_groups for tensor in group["params"]]

    def template() -> dict[str, Any]:
        live = optimizer.state_dict()
        # Before its first step an optimizer has no state, so its parameters show the layout.
        state = live.get("state", {})
        beside = {n: LaidOutLike(state.get(n), tensor) for n, tensor in enumerate(parameters)}
        return {**live, "state": beside}

    def load(stored: dict[str, Any]) -> None:
        # torch casts state to its parameter's dtype, which would copy and round the fp32 moments of
        # bf16 weights. So such state is inserted after the load.
        wider = []
        for position, tensor in enumerate(parameters):
            state = stored.get("state", {}).get(position)
            for key, value in state.items() if isinstance(state, dict) else ():
                if key != "step" and torch.is_tensor(value) and value.dtype != tensor.dtype:
                    wider.append((tensor, key, value))
                    state[key] = torch.empty(0)
        optimizer.load_state_dict(stored)
        for tensor, key, value in wider:
            optimizer.state[tensor][key] = value.to(tensor.device)

    def find_mismatch(stored: tree_nodes.Node) -> str | None:
        groups = tree_nodes.children(dict(tree_nodes.children(stored)).get("param_groups"))
        lists = (dict(tree_nodes.children(group)).get("params") for _, group in groups)
        theirs = [len(list(tree_nodes.children(params))) for params in lists]
        ours = [len(group["params"]) for group in optimizer.param_groups]
        if theirs in (ours, []):
            return None
        return f"stored with parameter groups of sizes {theirs}, wanted {ours}"

    # A wrapper, such as Accelerate's, keeps the real optimizer in `optimizer`.
    kind = type(getattr(optimizer, "optimizer", optimizer)).__name__
    return Stateful(
        optimizer.state_dict,
        load,
        template,
        find_mismatch=find_mismatch,
        optimizer=kind,
        parameters=parameters,
    )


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
    (torch.Tensor,),
    torch_kv_store,
    _stateful,
    encode=_encode,
    decoders={"torch.dtype": _dtype, "torch.device": torch.device},
    copier=TorchCopier,
)
