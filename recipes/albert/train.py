"""Pre-train ALBERT on plain text. Every rank runs this file."""

from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

import elaunch
from elaunch.recipes.common import checks
from elaunch.recipes.common.schedule import learning_rate

from .evaluation import evaluate
from .examples import Examples
from .lamb import lamb_for
from .loader import training_batches
from .model import Albert
from .objective import accumulate_gradient
from .precision import LossScaler, choose_precision
from .settings import Settings
from .sources import introduce, prepare_corpus


def main() -> None:
    settings = elaunch.recipe_settings(Settings)
    size = settings.resolved_size()
    corpus = prepare_corpus(settings)  # before joining, so that no rank waits in a collective
    train = Examples(corpus.train, corpus.vocabulary, size.length)
    held_out = Examples(corpus.held_out, corpus.vocabulary, size.length)

    job = elaunch.init("torch")
    checks.row_for_each_rank(size.batch_size, job.world_size)
    precision = choose_precision(settings.precision, job.device)
    if job.rank == 0:
        print(f"{introduce(corpus)}\ncomputing in {precision} on {job.device.type}", flush=True)

    torch.manual_seed(settings.seed)
    albert = Albert(size).to(job.device)
    model = DistributedDataParallel(albert)
    optimizer = lamb_for(model, size.learning_rate, settings.weight_decay)
    scaler = LossScaler(precision, job.device)
    state: dict[str, Any] = job.restore(
        {"model": model, "optimizer": optimizer, "scaler": scaler, **corpus.identity}
    )
    corpus.require_same(state)
    optimizer.param_groups[0]["weight_decay"] = settings.weight_decay  # overrides the restored one

    workers = settings.loader_workers
    if workers is None:
        workers = 1 if job.device.type == "cpu" else 4
    sampler = job.sampler(len(train), size.batch_size, seed=settings.seed)
    shares = training_batches(train, sampler, workers)

    for step, share in zip(job.steps(settings.steps), shares, strict=False):
        if step % settings.eval_every == 0:
            evaluate(job, albert, held_out, settings.eval_sample, size.micro_batch_size, precision)

        optimizer.zero_grad()
        loss = accumulate_gradient(model, share, size.micro_batch_size, precision, scaler)
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), settings.max_gradient_norm)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(step, size.learning_rate, size.warmup_steps)
        scaler.step(optimizer)  # skipped on every rank if fp16 overflowed on any
        scaler.update()
        job.commit(state, loss=loss)

    evaluate(job, albert, held_out, settings.eval_sample, size.micro_batch_size, precision)


if __name__ == "__main__":
    main()
