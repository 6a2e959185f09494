"""DDP whose result does not depend on the world size, with a batch that divides by none.

It runs for STEPS, or until there is a file `end` among the notes.
"""

import os
import time

import torch
from script import FOLDER, note, rank_fault

import elaunch

ROWS, BATCH = 50, 7

job = elaunch.init("torch")
torch.manual_seed(0)
data = torch.randn(ROWS, 8, dtype=torch.float64)
net = torch.nn.Linear(8, 1, dtype=torch.float64)
model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.5)
ballast = torch.arange(int(os.environ.get("BALLAST", 1 << 20)), dtype=torch.int32)
state = job.restore({"model": model, "optimizer": optimizer, "ballast": ballast})
note("restored", step=job.step, ballast=int(ballast[-1]))
for step in job.steps(int(os.environ.get("STEPS", 0)) or None):
    rank_fault(step, job)
    rows = job.indices(step, ROWS, BATCH)
    losses = (model(data[rows]) - data[rows].sum(1, keepdim=True)).square()
    optimizer.zero_grad()
    (losses.sum() * job.world_size / BATCH).backward()
    optimizer.step()
    ballast[-1] += 1
    time.sleep(float(os.environ.get("PACE", 0.03)))
    note("step", step=step, world=job.world_size)
    if job.rank == 0 and (FOLDER / "end").exists():
        job.stop()
    job.commit(state)
note("end", step=job.step, weights=net.weight[0].tolist(), ballast=int(ballast[-1]))
