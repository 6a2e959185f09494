"""A loop on Accelerate that saves its state every five steps."""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from script import note, rank_fault

accelerator = Accelerator(cpu=True)
assert accelerator.num_processes == 2
model = torch.nn.Linear(8, 1)
model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
first = int(Path("saved").read_text()) if Path("saved").exists() else 0
if first:
    accelerator.load_state(f"state-{first}")
for step in range(first, int(sys.argv[2])):
    rank_fault(step)
    note("step", step=step)
    optimizer.zero_grad()
    accelerator.backward(model(torch.randn(4, 8)).square().mean())
    optimizer.step()
    if (step + 1) % 5 == 0:
        accelerator.save_state(f"state-{step + 1}")
        accelerator.wait_for_everyone()
        if accelerator.is_main_process:
            Path("saved").write_text(str(step + 1))
        accelerator.wait_for_everyone()
note("end", step=step + 1)
accelerator.end_training()
