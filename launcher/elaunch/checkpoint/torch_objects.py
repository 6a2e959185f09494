"""torch modules, optimizers and generators as stateful objects."""

import collections
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from elaunch.checkpoint import nodes
from elaunch.checkpoint.marks import Beside, Buffer
from elaunch.checkpoint.objects import Stateful


def stateful(value: Any) -> Stateful | None:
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
    wrappers = list(_wrapper_prefixes(module))
    names = {_unwrapped(name, wrappers): name for name in live}

    def state() -> dict[str, Any]:
        buffers = {name for name, _ in module.named_buffers(remove_duplicate=False)}
        by_rank = _keeps_buffers_apart(module)
        return {
            stored: Buffer(live[name], by_rank) if name in buffers else live[name]
            for stored, name in names.items()
        }

    def load(stored: dict[str, Any]) -> None:
        wrapped: Any = collections.OrderedDict((names[name], stored[name]) for name in stored)
        wrapped._metadata = getattr(live, "_metadata", None)
        # The tensors are mostly full already. This runs the module's own hooks and extra state.
        module.load_state_dict(wrapped)

    return Stateful(state, load, lambda: {k: live[name] for k, name in names.items()}, strict=True)


def _wrapper_prefixes(module: nn.Module) -> Iterator[tuple[str, str]]:
    """For each wrapper, outermost first: its prefix in names, and what it adds to that."""
    for name, child in module.named_modules(remove_duplicate=False):
        prefix = f"{name}." if name else ""
        if isinstance(child, nn.parallel.DistributedDataParallel | nn.DataParallel):
            yield prefix, "module."
        elif "_orig_mod" in child._modules:
            yield prefix, "_orig_mod."


def _unwrapped(name: str, wrappers: list[tuple[str, str]]) -> str:
    for prefix, added in reversed(wrappers):
        if name.startswith(prefix + added):
            name = prefix + name[len(prefix + added) :]
    return name


def _keeps_buffers_apart(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return any(
        (isinstance(child, nn.parallel.DistributedDataParallel) and not child.broadcast_buffers)
        or (fsdp is not None and isinstance(child, fsdp.FSDPModule))
        for child in module.modules()
    )


def _optimizer(optimizer: torch.optim.Optimizer) -> Stateful:
    parameters = [tensor for group in optimizer.param_groups for tensor in group["params"]]

    def template() -> dict[str, Any]:
        live = optimizer.state_dict()
        # Before its first step an optimizer has no state, so its parameters show the layout.
        state = live.get("state", {})
        beside = {n: Beside(state.get(n), tensor) for n, tensor in enumerate(parameters)}
        return {**live, "state": beside}

    def load(stored: dict[str, Any]) -> None:
        optimizer.load_state_dict(stored)
        # That cast the state to the parameters' dtype, which loses fp32 moments of bf16 weights.
        for position, tensor in enumerate(parameters):
            loaded = optimizer.state.get(tensor, {})
            for key, value in stored.get("state", {}).get(position, {}).items():
                cast = loaded.get(key)
                if torch.is_tensor(value) and torch.is_tensor(cast) and cast.dtype != value.dtype:
                    loaded[key] = value.to(cast.device)

    def misfit(stored: nodes.Node) -> str | None:
        groups = nodes.children(dict(nodes.children(stored)).get("param_groups"))
        lists = (dict(nodes.children(group)).get("params") for _, group in groups)
        theirs = [len(list(nodes.children(params))) for params in lists]
        ours = [len(group["params"]) for group in optimizer.param_groups]
        if theirs in (ours, []):
            return None
        return f"stored with parameter groups of sizes {theirs}, wanted {ours}"

    return Stateful(optimizer.state_dict, load, template, misfit=misfit)
