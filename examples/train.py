"""A small regression in torch. `--forget optimizer` leaves that out of the saved state."""

import argparse

import torch
from torch.nn.parallel import DistributedDataParallel

import elaunch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--forget", choices=["optimizer", "scheduler", "noise"])
arguments = parser.parse_args()

job = elaunch.init("torch")
torch.manual_seed(0)
inputs = torch.randn(4096, 32).to(job.device)
targets = inputs.sin().sum(1, keepdim=True)

layers = torch.nn.Linear(32, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1)
model = DistributedDataParallel(torch.nn.Sequential(*layers).to(job.device))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10_000)
noise = torch.Generator(job.device).manual_seed(job.rank)

state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
state["noise"] = elaunch.PerRank(noise)
state.pop(arguments.forget, None)
state = job.restore(state)

for step in job.steps(10_000):
    rows = job.indices(step, len(inputs), 256)
    batch = torch.normal(inputs[rows], 0.1, generator=noise)
    loss = torch.nn.functional.mse_loss(model(batch), targets[rows])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
    job.commit(state, loss=loss)
