"""Stores the gradients that have accumulated since the last optimizer step.

Most loops still hold their gradients at a commit, but have already applied them. A hook notes each
gradient that an optimizer applies, so that those are left out.
"""

import functools
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from elaunch.checkpoint.tree_nodes import LaidOutLike, PerRank, Selection
from elaunch.frameworks.torch import arrays

_Applied = dict[int, tuple["weakref.ref[torch.Tensor]", int]]  # Gradients and versions, by id.

# By the optimizer that applied them.
_applied: "weakref.WeakKeyDictionary[Any, _Applied]" = weakref.WeakKeyDictionary()
_scalers: "weakref.WeakSet[Any]" = weakref.WeakSet()

_SHARED, _OWN, _CLEARED = "gradients", "unsynchronized gradients", "cleared"


@functools.cache
def watch_optimizers() -> None:
    register_optimizer_step_post_hook(_note_applied)


def note_scaler(scaler: Any) -> None:
    """Note an object that skips the steps whose gradients are not finite."""
    _scalers.add(scaler)


def _note_applied(optimizer: Any, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        _applied[optimizer] = {
            id(gradient): (weakref.ref(gradient), _version(gradient))
            for group in optimizer.param_groups
            for parameter in group["params"]
            if (gradient := parameter.grad) is not None and not gradient.is_inference()
        }


def _version(gradient: Any) -> int:
    if type(gradient) is torch.Tensor:
        return gradient._version
    # FSDP2 adds to the local shard directly.
    return int(gradient._version + getattr(gradient, "_local_tensor", gradient)._version)


def state(parameters: Mapping[Any, Any], are_replicated: bool) -> dict[str, Any]:
    """`are_replicated` says whether the ranks have averaged the gradients that are not sharded."""
    present = {name: each.grad for name, each in parameters.items() if each.grad is not None}
    known = list(_applied.values())
    pending = {}
    for name, gradient in present.items():
        noted = (each.get(id(gradient)) for each in known)
        applied = max((it[1] for it in noted if it and it[0]() is gradient), default=None)
        if applied is None or not _is_already_applied(gradient, applied):
            pending[name] = gradient
    if not any(arrays.is_split(each) or _has_values(each) for each in pending.values()):
        pending = {}  # after zero_grad(set_to_none=False)
    shared = {n: each for n, each in pending.items() if are_replicated or arrays.is_split(each)}
    own = {name: _local(each) for name, each in pending.items() if name not in shared}
    # An optimizer treats a gradient of zeros differently from none.
    cleared = len(present) > len(pending) and _describe_cleared(parameters, present, pending)
    return {_SHARED: shared, _OWN: PerRank(own, reset=True), _CLEARED: PerRank(cleared, reset=True)}


def _is_already_applied(gradient: Any, applied: int) -> bool:
    """Whether an applied gradient is unchanged, or is a shard that has since been set to zero.

    Zeros alone do not show a `zero_grad`, as one rank's shard of a new gradient may be all zeros.
    """
    changes = _version(gradient) - applied
    return changes == 0 or (
        changes == 1 and arrays.is_split(gradient) and not _has_values(gradient)
    )


def _has_values(gradient: Any) -> bool:
    return bool(_values(gradient).any())


def _values(gradient: Any) -> torch.Tensor:
    local: torch.Tensor = getattr(gradient, "_local_tensor", gradient)
    return local._values() if local.is_sparse else local


def _local(gradient: Any) -> Any:
    """A DTensor whose reduction is pending is stored as each rank's own addend."""
    return gradient._local_tensor if arrays.is_dtensor(gradient) else gradient


def _describe_cleared(
    parameters: Mapping[Any, Any], present: Mapping[Any, Any], pending: Mapping[Any, Any]
) -> str:
    """One bit for each parameter, in hexadecimal, since every rank stores this."""
    bits = (
        name in present and name not in pending and not present[name].is_sparse
        for name in parameters
    )
    return f"{int(''.join(str(int(bit)) for bit in bits)[::-1], 2):x}"


def template(parameters: Mapping[Any, Any]) -> dict[str, Any]:
    beside = Selection({name: LaidOutLike(None, each) for name, each in parameters.items()})
    return {
        _SHARED: beside,
        _OWN: PerRank(Selection(dict.fromkeys(parameters))),
        _CLEARED: PerRank(None),
    }


def zero_if_not_finite(pending: Mapping[Any, Any]) -> str | None:
    """A rollback must not restore non-finite gradients, unless a scaler will skip their step."""
    if _scalers or all(_values(each).isfinite().all() for each in pending.values()):
        return None
    for gradient in pending.values():
        _values(gradient).zero_()
    return "the stored gradients were not finite, so they were set to zero"


def load(parameters: Mapping[Any, Any], stored: Mapping[str, Any]) -> str | None:
    """Returns a warning, if there is one."""
    own, cleared = (stored[key].value if key in stored else None for key in (_OWN, _CLEARED))
    pending = stored.get(_SHARED, {}) | (own or {})
    warning = zero_if_not_finite(pending)
    bits = int(cleared or "0", 16)
    for position, (name, parameter) in enumerate(parameters.items()):
        if name in pending:
            parameter.grad = pending[name]
        elif bits >> position & 1:
            _clear(parameter)
        elif parameter.grad is not None:
            parameter.grad = None
    return warning


def _clear(parameter: Any) -> None:
    """Reuse the gradient's memory. It may be a view of a buffer, and new memory is slow to fill."""
    gradient = parameter.grad
    if (
        type(gradient) is torch.Tensor
        and not (gradient.requires_grad or gradient.is_inference())
        and gradient.layout == torch.strided
        and (gradient.shape, gradient.dtype) == (parameter.shape, parameter.dtype)
    ):
        gradient.zero_()
    else:
        parameter.grad = torch.zeros_like(parameter, requires_grad=False)
