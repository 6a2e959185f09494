"""DDP with all that makes an exact resume hard: several buckets, BatchNorm, dropout, a schedule,
a DataLoader with a worker, per-rank state, and all three global random streams."""

import hashlib
import os
import random
import sys
import time

import numpy as np
import torch
from script import note, rank_fault
from torch import nn

import elaunch

ROWS, BATCH, WIDTH = 100, 16, 300


class Noisy(torch.utils.data.Dataset):
    def __getitem__(self, row):
        clean = np.random.default_rng(int(row)).normal(size=WIDTH)
        return (clean + np.random.default_rng(row.seed).normal(size=WIDTH)).astype(np.float32)


def main(steps):
    rank_fault("start")
    job = elaunch.init("torch")
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(job.rank)
    layers = [nn.Linear(WIDTH, WIDTH) for _ in range(4)]
    net = nn.Sequential(*layers[:2], nn.BatchNorm1d(WIDTH), nn.Dropout(0.2), *layers[2:])
    model = nn.parallel.DistributedDataParallel(net, bucket_cap_mb=0.5)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [5, 15])
    seen = elaunch.PerRank([], reset=True)
    state = job.restore({"model": model, "optimizer": optimizer, "lr": schedule, "seen": seen})
    sampler = job.sampler(ROWS, BATCH)
    loader = torch.utils.data.DataLoader(
        Noisy(), batch_sampler=sampler, generator=sampler.generator, num_workers=1
    )
    for step, batch in zip(job.steps(steps), loader, strict=False):
        rank_fault(step, job)
        loss = model(batch * (random.random() + np.random.rand())).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        seen.value.append(loss.item())
        time.sleep(float(os.environ.get("PACE", 0)))
        note("step", step=step)
        job.commit(state, loss=loss)
    weights = b"".join(p.detach().numpy().tobytes() for p in net.parameters())
    note("end", digest=hashlib.sha256(weights + repr(seen.value).encode()).hexdigest())


if __name__ == "__main__":
    main(int(sys.argv[1]) or None)
