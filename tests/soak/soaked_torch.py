"""DDP with Adam, a schedule, dropout, a loader's worker, per-rank state and the global streams."""

import random
import sys

import numpy as np
import torch
import triggers
from torch import nn

import elaunch

ROWS, BATCH, WIDTH = 1000, 12, 96


class Noisy(torch.utils.data.Dataset):
    def __getitem__(self, row):
        return np.random.default_rng([int(row), row.seed]).normal(size=WIDTH).astype(np.float32)


def pass_along(job):
    """As between the stages of a pipeline."""
    token = torch.zeros(1)
    triggers.take("send", job)
    if job.rank > 0:
        torch.distributed.recv(token, job.rank - 1)
    if job.rank < job.world_size - 1:
        torch.distributed.send(token, job.rank + 1)


def main(steps):
    triggers.take("start")
    job = elaunch.init("torch")
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(job.rank)
    net = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.2), nn.Linear(WIDTH, WIDTH))
    model = nn.parallel.DistributedDataParallel(net, bucket_cap_mb=0.03)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)
    digest, mean = triggers.LossDigest(job), torch.zeros(WIDTH)
    own = elaunch.PerRank({"digest": digest, "mean": mean})
    state = job.restore({"model": model, "optimizer": optimizer, "lr": schedule, "own": own})
    sampler = job.sampler(ROWS, BATCH)
    loader = torch.utils.data.DataLoader(
        Noisy(),
        batch_sampler=sampler,
        generator=sampler.generator,
        num_workers=1,
        collate_fn=np.stack,
    )
    for step, rows in zip(job.steps(steps), loader, strict=False):
        scale = (
            np.nan if triggers.take("step", job) == "nan" else random.random() + np.random.rand()
        )
        batch = torch.from_numpy(rows) * scale * triggers.error_factor()
        mean.lerp_(batch.mean(0), 0.01)
        loss = (model(batch - mean) - batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        pass_along(job)
        triggers.take("update", job)
        optimizer.step()
        schedule.step()
        digest.end_step(step, loss.item())
        job.commit(state, loss=loss)
    digest.end_run(
        weights=[each.detach().numpy() for each in net.parameters()],
        optimizer=[v.numpy() for each in optimizer.state.values() for v in each.values()],
        schedule=schedule.get_last_lr(),
        per_rank=[mean.numpy()],
        streams=[random.random(), np.random.rand(), torch.get_rng_state().numpy()],
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) or None)
