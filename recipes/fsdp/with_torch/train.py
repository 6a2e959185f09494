"""Train the decoder in PyTorch, with its weights, their average and AdamW's moments sharded."""

from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh

import elaunch
from elaunch.recipes.common.schedule import learning_rate

from ..batches import Batches, prepare_corpus
from ..evaluation import evaluate
from ..settings import ADAM_BETAS, Settings
from ..weights import ema_pull
from .sharding import held_out_loss, mean_loss, sharded_decoder


def main() -> None:
    settings = elaunch.recipe_settings(Settings)
    size = settings.resolved_size()
    corpus = prepare_corpus(settings)  # before joining, so that no rank waits in a collective

    job = elaunch.init("torch")
    if job.device.type == "cpu" and torch.__version__ < "2.7":  # torch compares these as versions
        raise elaunch.UsageError(
            f"FSDP2 in torch {torch.__version__} needs a GPU. Upgrade to torch 2.7 or later, or "
            "add recipe.framework=jax"
        )
    mesh = init_device_mesh(job.device.type, (job.world_size,))
    batches = Batches(job, corpus, settings)
    if job.rank == 0:
        print(f"{corpus.description}\nshards of each weight: {job.world_size}", flush=True)

    model = sharded_decoder(settings, mesh)
    ema = sharded_decoder(settings, mesh).requires_grad_(False)
    weights, averages = list(model.parameters()), list(ema.parameters())
    groups: list[dict[str, Any]] = [
        {"params": [w for w in weights if w.ndim == 2], "weight_decay": settings.weight_decay},
        {"params": [w for w in weights if w.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=ADAM_BETAS, fused=True)
    state: dict[str, Any] = {"model": model, "ema": ema, "optimizer": optimizer}
    state = job.restore(state | corpus.identity)
    corpus.require_same(state)
    optimizer.param_groups[0]["weight_decay"] = settings.weight_decay  # not the stored one

    if job.step == 0:
        evaluate(batches, 0, state, held_out_loss)
    for step in job.steps(settings.steps):
        optimizer.zero_grad()
        loss = mean_loss(model, batches.training(step))
        torch.nn.utils.clip_grad_norm_(weights, settings.max_gradient_norm, foreach=True)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(step, size.learning_rate, size.warmup_steps)
        optimizer.step()
        with torch.no_grad():
            for average, weight in zip(averages, weights, strict=True):
                average.lerp_(weight, ema_pull(step, size.ema_decay))

        due = settings.evaluates_after(step + 1)
        scores = evaluate(batches, step + 1, state, held_out_loss) if due else {}
        job.commit(state, loss=loss, **scores)


if __name__ == "__main__":
    main()
