"""`STEPS`: ZeRO with accumulation, so the ranks' trees only start to differ at the fourth step.

From the tenth step, the ranks of each parity also share an expert of their own. With 0 steps, it
runs until there is a file `end` among the notes.
"""

import sys

import torch
from script import FOLDER, note
from torch.distributed.optim import ZeroRedundancyOptimizer

import elaunch

job = elaunch.init("torch")
torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
experts, mine = {}, f"expert{job.rank % 2}"
state = job.restore({"model": model, "optimizer": optimizer, "experts": experts})
for step in job.steps(int(sys.argv[1]) or None):
    model(torch.full((1, 4), float(step + job.rank))).square().sum().backward()
    if step % 4 == 3:
        optimizer.step()
        optimizer.zero_grad()
    if step >= 9:
        experts[mine] = experts.get(mine, 0) + net[0].bias.detach() * (job.rank % 2 + 1)
    note("step", step=step)
    if job.rank == 0 and (FOLDER / "end").exists():
        job.stop()
    job.commit(state)
note("end", weights=net[0].weight.tolist(), experts={k: v.tolist() for k, v in experts.items()})
