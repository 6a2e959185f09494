"""FSDP2 with torch's distributed checkpoints."""

import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from script import note, rank_fault
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

torch.distributed.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2,))
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 2))
for part in (model[0], model[2], model):
    fully_shard(part, mesh=mesh)
optimizer = torch.optim.Adam(model.parameters())


def state():
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


first = max((int(file.parent.name) for file in Path().glob("out/*/.metadata")), default=0)
if first:
    dcp.load(saved := state(), checkpoint_id=f"out/{first}")
    set_state_dict(
        model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
    )
for step in range(first, int(sys.argv[2])):
    rank_fault(step)
    note("step", step=step)
    optimizer.zero_grad()
    model(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()
    if (step + 1) % 5 == 0:
        dcp.save(state(), checkpoint_id=f"out/{step + 1}")
note("end", step=step + 1)
torch.distributed.destroy_process_group()
