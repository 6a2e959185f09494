"""Train the decoder in PyTorch, with its weights, their average and AdamW's moments sharded."""

from typing import Any

import torch

import elaunch
from elaunch.recipes.common.schedule import learning_rate

from ..batches import Batches, prepare_corpus
from ..evaluation import evaluate
from ..settings import ADAM_BETAS, Settings
from ..weights import ema_pull
from .gradients import clip_gradients
from .layout import make_layout
from .passes import Passes
from .sharding import sharded_decoder


def main() -> None:
    settings = elaunch.recipe_settings(Settings)
    size = settings.resolved_size()
    corpus = prepare_corpus(settings)  # before joining, so that no rank waits in a collective

    job = elaunch.init("torch")
    layout = make_layout(job, settings)
    batches = Batches(job, corpus, settings, shard=layout.data_shard)
    if job.rank == 0:
        print(f"{corpus.description}\n{layout.description}", flush=True)

    # Both hold only this rank's stage, but use the whole model's names, so any split can load them.
    model = sharded_decoder(settings, layout)
    ema = sharded_decoder(settings, layout, source=model).requires_grad_(False)
    passes = Passes(model, layout)
    weights, averages = list(model.parameters()), list(ema.parameters())
    groups: list[dict[str, Any]] = [
        {"params": [w for w in weights if w.ndim == 2], "weight_decay": settings.weight_decay},
        {"params": [w for w in weights if w.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=ADAM_BETAS, fused=True)
    state: dict[str, Any] = {"model": model, "ema": ema, "optimizer": optimizer}
    state = job.restore(state | corpus.identity)
    corpus.require_same(state)
    optimizer.param_groups[0]["weight_decay"] = settings.weight_decay  # overrides the restored one

    if job.step == 0:
        evaluate(batches, 0, state, passes.held_out_loss)
    for step in job.steps(settings.steps):
        optimizer.zero_grad()
        loss = passes.train(batches.training(step))
        clip_gradients(model, layout, settings.max_gradient_norm)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(step, size.learning_rate, size.warmup_steps)
        optimizer.step()
        with torch.no_grad():
            for average, weight in zip(averages, weights, strict=True):
                average.lerp_(weight, ema_pull(step, size.ema_decay))

        due = settings.evaluates_after(step + 1)
        scores = evaluate(batches, step + 1, state, passes.held_out_loss) if due else {}
        job.commit(state, loss=loss, **scores)


if __name__ == "__main__":
    main()
