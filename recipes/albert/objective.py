"""The two tasks, masked words and sentence order, and the gradient of a step."""

import contextlib
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from .examples import NO_TARGET, Batch


class Scores(NamedTuple):
    """Sums, over a batch's hidden tokens and over its rows."""

    word_loss: Tensor
    words_right: Tensor
    order_loss: Tensor
    orders_right: Tensor


def score(model: nn.Module, batch: Batch, precision: torch.dtype) -> Scores:
    device = next(model.parameters()).device
    tokens, segments, places, targets, swapped = (
        torch.from_numpy(part).to(device, non_blocking=True) for part in batch
    )
    with torch.autocast(device.type, precision, enabled=precision != torch.float32):
        words, order = model(tokens, segments, places)
    words, targets = words.flatten(0, 1).float(), targets.flatten()
    return Scores(
        cross_entropy(words, targets, ignore_index=NO_TARGET, reduction="sum"),
        (words.argmax(-1) == targets).sum(),
        cross_entropy(order.float(), swapped, reduction="sum"),
        (order.argmax(-1) == swapped).sum(),
    )


def accumulate_gradient(
    model: DistributedDataParallel,
    share: Batch,
    micro_batch_size: int,
    precision: torch.dtype,
    scaler: torch.amp.GradScaler,
) -> Tensor:
    """Accumulate the global batch's scaled gradient. Returns this rank's estimate of the loss.

    Rows hide unequal numbers of tokens, so a mean of each micro-batch's mean would depend on how
    the batch is divided. Each sum is divided by the count over all ranks instead.
    """
    counts = torch.tensor([share.target_count, share.rows])  # on the CPU: no wait for a GPU
    dist.all_reduce(counts)
    targets, rows = counts.tolist()

    losses = []
    micro_batches = share.split(micro_batch_size)
    for batch in micro_batches:
        # Only the last micro-batch all-reduces, so ranks may have different numbers of them.
        with contextlib.nullcontext() if batch is micro_batches[-1] else model.no_sync():
            scores = score(model, batch, precision)
            loss = scores.word_loss / targets + scores.order_loss / rows
            loss = loss * dist.get_world_size()  # DDP averages over ranks
            scaler.scale(loss).backward()
        losses.append(loss.detach())
    return torch.stack(losses).sum()
