"""The group that `elaunch.init` joins, used as scripts use their own."""

import torch
import torch.distributed as dist
from device import DEVICE
from script import note
from sharing import share_the_gpu

import elaunch


def total(device, group=None):
    value = torch.tensor([job.rank + 1.0], device=device)
    dist.all_reduce(value, group=group)
    return value.item()


share_the_gpu()
job = elaunch.init("torch")
assert job.device == DEVICE, job.device
note("joined", backend=str(dist.get_backend()))
note("summed", totals=[total(DEVICE), total("cpu")])
# Each of these leaves a rank out.
subgroups = [dist.new_group([rank], backend="gloo") for rank in range(job.world_size)]
note("subgroup", total=total("cpu", subgroups[job.rank]))
assert total(DEVICE) == 3
