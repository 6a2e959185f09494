"""Sum tied gradients and clip gradients across ranks, before the optimizer's step."""

from typing import Any

import torch
import torch.distributed as dist
from torch.nn.utils import clip_grad_norm_, get_total_norm

from .layout import Layout
from .model import Decoder


def sum_tied_gradients(model: Decoder, layout: Layout) -> None:
    """The first and the last stage both have `tokens`. Both get the sum, so they stay equal."""
    if model.is_first == model.is_last:
        return
    gradient: Any = model.tokens.weight.grad
    own = gradient.to_local()
    other, peer = torch.empty_like(own), layout.rank_of(-1 if model.is_first else 0)
    exchange = [dist.P2POp(dist.isend, own, peer), dist.P2POp(dist.irecv, other, peer)]
    for request in dist.batch_isend_irecv(exchange):
        request.wait()
    own += other


def clip_gradients(model: Decoder, layout: Layout, max_norm: float) -> None:
    """Clip by the norm of the whole model's gradients, in which each number counts once."""
    weights: list[Any] = [*model.parameters()]
    if not (layout.stages or layout.tensor):
        clip_grad_norm_(weights, max_norm, foreach=True)
        return
    # torch's function would see only this stage, and cannot mix weights of different meshes.
    counted = [w.grad.to_local() for w in weights if not _is_copy(w, model, layout)]
    square = get_total_norm(counted, foreach=True).to(layout.device) ** 2
    dist.all_reduce(square)
    scale = (max_norm / (square.sqrt() + 1e-6)).clamp(max=1.0)
    for weight in weights:
        weight.grad.to_local().mul_(scale)


def _is_copy(weight: Any, model: Decoder, layout: Layout) -> bool:
    """Whether an earlier stage or tensor rank has the same part of this weight."""
    if model.is_last and not model.is_first and weight is model.tokens.weight:
        return True
    if layout.tensor and layout.tensor.get_local_rank() > 0:
        return bool(weight.device_mesh.ndim == 1 or weight.placements[-1].is_replicate())
    return False
