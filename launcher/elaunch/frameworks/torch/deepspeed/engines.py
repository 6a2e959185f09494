"""Finds the DeepSpeed engine that a model or an optimizer belongs to."""

import gc
import sys
import weakref
from typing import Any

import torch
from torch import nn

_ENGINE_MODULE = "deepspeed.runtime.engine"

_known: "weakref.WeakSet[Any]" = weakref.WeakSet()
# For each optimizer that had no engine, the ids of its first parameters at that time.
_searched: "weakref.WeakKeyDictionary[Any, list[int]]" = weakref.WeakKeyDictionary()


def engine_class() -> type | None:
    """Return None if the script has not imported DeepSpeed."""
    return getattr(sys.modules.get(_ENGINE_MODULE), "DeepSpeedEngine", None)


def of_module(module: nn.Module, kind: type) -> Any:
    """Return the engine that is this module or wraps it, or None."""
    # A model's only reference to its engine is in the closure of a hook.
    enclosed = [
        cell.cell_contents
        for hook in reversed(module._forward_pre_hooks.values())
        if getattr(hook, "__module__", None) == _ENGINE_MODULE
        for cell in hook.__closure__ or ()
    ]
    for each in (module, *enclosed):
        if isinstance(each, kind) and (each is module or vars(each)["module"] is module):
            _known.add(each)
            return each
    return None


def of_optimizer(optimizer: Any, kind: type) -> Any:
    """Return the engine that steps this optimizer, or None."""
    if (engine := _among_known(optimizer)) is not None:
        return engine
    # An optimizer has no reference to its engine, so this searches the heap, but only once.
    groups = optimizer.param_groups if isinstance(optimizer, torch.optim.Optimizer) else ()
    first = [id(tensor) for group in groups for tensor in group["params"][:1]]
    if _searched.get(optimizer) != first:
        _searched[optimizer] = first
        found = gc.get_referrers(*_with_subclasses(kind))
        _known.update(each for each in found if issubclass(type(each), kind))
    return _among_known(optimizer)


def is_optimizer(value: Any) -> bool:
    """DeepSpeed's wrappers are not torch optimizers."""
    return isinstance(value, torch.optim.Optimizer) or any(
        kind.__name__ == "DeepSpeedOptimizer" for kind in type(value).__mro__
    )


def _among_known(optimizer: Any) -> Any:
    inner = vars(optimizer).get("optimizer")  # Accelerate wraps DeepSpeed's wrapper.
    for engine in _known:
        its = (vars(engine).get("optimizer"), vars(engine).get("basic_optimizer"))
        if any(each is not None and (each is optimizer or each is inner) for each in its):
            return engine
    return None


def _with_subclasses(kind: type) -> list[type]:
    children: list[type] = kind.__subclasses__()
    return [kind, *(each for child in children for each in _with_subclasses(child))]
