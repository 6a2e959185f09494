"""DDP in which a rank leaves the usual order of collectives. RANK_FAULTS says how, at step 12."""

import contextlib

import torch
import torch.distributed as dist
from script import rank_fault

dist.init_process_group("gloo")
net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8))
model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def train():
    for step in range(15):
        loss = model(torch.randn(4, 8)).square().mean()
        if rank_fault(f"{step}-backward") == "oversized":
            dist.all_reduce(torch.ones(9999))
        loss.backward()
        optimizer.step()
        if step == 12:
            if rank_fault(step) == "evaluate":  # DDP broadcasts its buffers, as in every step.
                model(torch.randn(4, 8))
            dist.barrier()


try:
    raise FileNotFoundError("no checkpoint, so start from scratch")
except FileNotFoundError:
    with contextlib.ExitStack() as afterwards:
        afterwards.callback(dist.barrier)
        train()
dist.destroy_process_group()
