"""Train a Conformer-CTC on LibriSpeech with PyTorch."""

import torch
from torch.nn.parallel import DistributedDataParallel

import elaunch
from elaunch.recipes.common import checks
from elaunch.recipes.common.schedule import learning_rate

from ..evaluation import evaluate
from ..settings import Settings
from ..sizes import BETAS
from ..sources import introduce, prepare_corpus
from .loader import training_batches
from .model import Conformer, ctc_losses
from .transcriber import Transcriber


def main() -> None:
    settings = elaunch.recipe_settings(Settings)
    size = settings.resolved_size()
    corpus = prepare_corpus(settings)  # before joining, so that no rank waits in a collective

    job = elaunch.init("torch")
    checks.row_for_each_rank(size.batch_size, job.world_size)
    if job.rank == 0:
        print(introduce(settings, corpus), flush=True)

    torch.manual_seed(settings.seed + job.rank)  # dropout differs by rank; DDP copies the weights
    conformer = Conformer(size).to(job.device)
    model = DistributedDataParallel(conformer)
    optimizer = torch.optim.AdamW(
        model.parameters(), betas=BETAS, weight_decay=settings.weight_decay, fused=True
    )
    state = job.restore({"model": model, "optimizer": optimizer})
    optimizer.param_groups[0]["weight_decay"] = settings.weight_decay  # overrides the restored one

    lengths = [utterance.samples for utterance in corpus.train]
    sampler = job.sampler(len(lengths), size.batch_size, lengths=lengths, seed=settings.seed)
    workers = settings.resolved_loader_workers(on_cpu=job.device.type == "cpu")
    masking = size.masking if settings.spec_augment else None
    batches = training_batches(corpus.train, sampler, masking, workers)
    transcriber = Transcriber(job, conformer)

    for step, batch in zip(job.steps(settings.steps), batches, strict=False):
        if step % settings.eval_every == 0:
            evaluate(job, transcriber, corpus, step, settings.eval_sample)

        # DDP averages over ranks, whose shares may differ by a row; this weighs all rows alike.
        loss = ctc_losses(model, batch, job.device).sum() * job.world_size / size.batch_size
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(model.parameters(), settings.max_gradient_norm)
        optimizer.param_groups[0]["lr"] = learning_rate(step, size.learning_rate, size.warmup_steps)
        optimizer.step()
        job.commit(state, loss=loss)

    evaluate(job, transcriber, corpus, job.step, settings.eval_sample, final=True)


if __name__ == "__main__":
    main()
