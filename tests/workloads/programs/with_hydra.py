"""DDP in a script that is itself a Hydra app, with overrides of its own."""

from pathlib import Path

import hydra
import torch
from script import RANK, note, rank_fault


@hydra.main(version_base="1.3")
def main(config):
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer, file, first = torch.optim.SGD(model.parameters()), Path("saved.pt"), 0
    if file.exists():
        first, weights = torch.load(file)
        model.load_state_dict(weights)
    for step in range(first, config.steps):
        rank_fault(step)
        note("step", step=step)
        optimizer.zero_grad()
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
        if (step + 1) % 5 == 0 and RANK == 0:
            torch.save((step + 1, model.state_dict()), "draft.pt")
            Path("draft.pt").replace(file)
    note("end", step=step + 1)
    torch.distributed.destroy_process_group()


main()
