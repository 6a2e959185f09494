"""`save DIR` or `load DIR`: FSDP2 and hand-placed DTensors, through elaunch.save and load."""

import os
import sys

import pytest
import torch
import torch.distributed as dist
from script import RANK, note
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

import elaunch

action, folder = sys.argv[1:]
dist.init_process_group("gloo")
world = dist.get_world_size()
line = init_device_mesh("cpu", (world,))
torch.manual_seed(0 if action == "save" else 1)
# One output row, so that some ranks hold an empty shard.
model = fully_shard(nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 1)), mesh=line)
optimizer = torch.optim.AdamW(model.parameters())
grid = torch.arange(70.0).reshape(7, 10) * (action == "save")
if action == "save":
    model(torch.randn(3, 5)).sum().backward()
    optimizer.step()
    square = init_device_mesh("cpu", (2, world // 2))
    placed = [
        distribute_tensor(grid, square, [first, Shard(1)]) for first in (Replicate(), Shard(0))
    ]
else:
    placed = [distribute_tensor(grid, line, [where]) for where in (Shard(0), Replicate())]
state = {"model": model, "optimizer": optimizer, "placed": placed}

if action == "save":
    # Large enough to be cut between the ranks that hold it.
    big = torch.arange(18 << 20, dtype=torch.int32).reshape(-1, 1024)
    elaunch.save(state | {"big": big, "mine": elaunch.PerRank({"rank": RANK})}, folder)
    for differing in (torch.tensor([1.0, RANK]), {"epoch": RANK}, torch.zeros(RANK + 1)):
        with pytest.raises(elaunch.ReplicaMismatch, match=r"at odd\b.*PerRank"):
            elaunch.save(state | {"odd": differing}, f"{folder}-mixed")
    with pytest.raises(TypeError, match="nothing is pickled"):
        elaunch.save(elaunch.PerRank(object() if RANK == 1 else 0), folder)
    with pytest.raises(TypeError, match="pending reduction"):
        elaunch.save(torch.distributed.tensor.DTensor.from_local(grid, line, [Partial()]), folder)
else:
    for key, like in state.items():
        elaunch.load(folder, like, subtree=key)
    with pytest.raises(elaunch.StateMismatch, match="stored by 4 ranks, wanted by 3"):
        elaunch.load(folder, elaunch.PerRank({}), subtree="mine")
    afresh = elaunch.load(folder, elaunch.PerRank({"rank": -1}, reset=True), subtree="mine")
    assert afresh.value == {"rank": -1}

moments = [optimizer.state[p]["exp_avg"] for p in model.parameters()]
note(action, values=[t.full_tensor().tolist() for t in [*model.parameters(), *moments, *placed]])
dist.barrier()
os._exit(0)  # gloo's threads can abort an interpreter that is shutting down
