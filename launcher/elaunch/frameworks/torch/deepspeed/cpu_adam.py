"""Restores the part of DeepSpeedCPUAdam's state that exists only in its C++ object.

That object computes the powers of the betas as running products, but calls `pow` after a jump in
the step count or a change of the betas. The two round differently.
"""

import weakref
from typing import Any

import torch

_initial_betas: "weakref.WeakKeyDictionary[Any, list[Any]]" = weakref.WeakKeyDictionary()


def note_initial_betas(optimizer: Any) -> None:
    if hasattr(optimizer, "ds_opt_adam"):
        _initial_betas.setdefault(optimizer, _betas(optimizer))


def replay_steps(optimizer: Any) -> None:
    """Count up to the restored step, on a scratch tensor."""
    # If a scheduler changes the betas, the next step calls `pow` in any case.
    if optimizer not in _initial_betas or (betas := _betas(optimizer)) != _initial_betas[optimizer]:
        return
    last = max((int(state["step"]) for state in optimizer.state.values()), default=0)
    scratch = [torch.zeros(1) for _ in range(4)]
    first, betas = (1, betas[:1]) if len(set(betas)) == 1 else (max(last, 1), betas)
    for step in range(first, last + 1):
        for pair in betas:
            optimizer.ds_opt_adam.adam_update(
                optimizer.opt_id, step, 0.0, *pair, 1.0, 0.0, True, *scratch
            )


def _betas(optimizer: Any) -> list[tuple[float, ...]]:
    return [tuple(group["betas"]) for group in optimizer.param_groups]
