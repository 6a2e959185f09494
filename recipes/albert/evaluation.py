"""Score held-out pairs on all ranks together, and print the result."""

import torch
import torch.distributed as dist

import elaunch

from .examples import Examples
from .model import Albert
from .objective import score


@torch.no_grad()
def evaluate(
    job: elaunch.Job,
    model: Albert,
    examples: Examples,
    sample: int,
    micro_batch_size: int,
    precision: torch.dtype,
) -> None:
    """Score `sample` evenly spaced pairs, with the same masks and swaps every time.

    `model` has no DDP wrapper: ranks run unequal numbers of batches, which DDP does not allow.
    """
    sample = min(sample, len(examples))
    if not sample:
        return
    share = [n * len(examples) // sample for n in job.shard(sample)]
    sums = torch.zeros(5, dtype=torch.float64)
    with job.phase("eval"):
        for start in range(0, len(share), micro_batch_size):
            rows = share[start : start + micro_batch_size]
            batch = examples.batch(rows, seeds=rows)
            sums += torch.tensor([*map(float, score(model, batch, precision)), batch.target_count])
        dist.all_reduce(sums)
    word_loss, words_right, order_loss, orders_right, targets = sums.tolist()
    if job.rank == 0:
        print(
            f"step {job.step}, {sample:,} held-out pairs: "
            f"masked words {words_right / targets:.1%} right, loss {word_loss / targets:.3f}; "
            f"sentence order {orders_right / sample:.1%} right, loss {order_loss / sample:.3f}",
            flush=True,
        )
