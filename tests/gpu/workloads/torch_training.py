"""DDP with dropout, BatchNorm and AdamW, whose data comes from the device's random stream."""

import hashlib
import os
import time

import device
import torch
from script import note, rank_fault
from sharing import copy_as_from_a_device, share_the_gpu
from torch import nn

import elaunch

WIDTH = 256
FAULTS = {
    "assert": device.fail_an_assertion,
    "exhaust": device.exhaust_memory,
    "kernel": device.hang_a_kernel,
}

share_the_gpu()
copy_as_from_a_device("torch")
torch.use_deterministic_algorithms("CUBLAS_WORKSPACE_CONFIG" in os.environ)
job = elaunch.init("torch")
assert job.device == device.DEVICE, job.device
if "NO_RECORDS" not in os.environ:  # A rank that writes them is never idle.
    device.keep_flight_records()
torch.manual_seed(job.rank)
layers = [nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(0.2), nn.Linear(WIDTH, WIDTH)]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).to(job.device))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
state = job.restore({"model": model, "optimizer": optimizer})
error = 1.0

for step in job.steps(int(os.environ["STEPS"])):
    kind = rank_fault(step)
    error = 1e3 if kind == "miscalculate" else error
    rows = torch.randn(16, WIDTH, device=job.device)
    loss = (model(rows) - error * rows).square().mean()
    if fault := FAULTS.get(kind):
        fault()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    note("step", step=step, loss=loss.item())
    time.sleep(0.05)
    job.commit(state, loss=loss)

moments = [each["exp_avg_sq"] for each in optimizer.state.values()]
data = b"".join(each.detach().cpu().numpy().tobytes() for each in [*model.parameters(), *moments])
note("end", step=job.step, digest=hashlib.sha256(data).hexdigest())
