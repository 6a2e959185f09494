"""DDP as written for torchrun. It never imports elaunch, and starts over in every attempt."""

import os
import sys
import time

import torch
import torch.distributed as dist
from script import RANK, note, rank_fault

rank_fault("start")
dist.init_process_group("gloo")
net = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(int(sys.argv[1]) or sys.maxsize):
    if rank_fault(step) == "evaluate":  # alone, for longer than the step's deadline
        for _ in range(int(os.environ["EVALUATIONS"])):
            net(torch.ones(1, 8))
            time.sleep(0.5)
    loss = model(torch.randn(4, 8)).square().mean()
    rank_fault(f"{step}-backward")
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    time.sleep(0.1 if os.environ.get("STRAGGLER") == str(RANK) else 0.01)
    note("step", step=step)
dist.barrier()
dist.destroy_process_group()
note("end")
