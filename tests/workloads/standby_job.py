"""A DDP or FSDP2 job that runs until the test ends it. `set_up.py`, if there is one, runs in its
set-up. STYLE may name "warm-up", "compile" and "fsdp"."""

import hashlib
import os
import runpy
import time

import torch
from script import ATTEMPT, FOLDER, note, rank_fault
from torch import nn

import elaunch

STYLE, STEPS = os.environ.get("STYLE", ""), int(os.environ.get("STEPS", 0))


def scheduling():
    threads = map(int, os.listdir("/proc/self/task"))
    with open("/proc/self/oom_score_adj") as file:
        return {"policies": sorted({*map(os.sched_getscheduler, threads)}), "oom": int(file.read())}


job = elaunch.init("torch")
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Dropout(0.2), nn.Linear(32, 1))
if "fsdp" in STYLE:
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(net)
else:
    model = nn.parallel.DistributedDataParallel(net)
forward = torch.compile(model, backend="aot_eager") if "compile" in STYLE else model
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
print(f"set-up of attempt {ATTEMPT}")
if os.path.exists("set_up.py"):
    runpy.run_path("set_up.py", {"attempt": ATTEMPT, "rank": job.rank, "note": note})
note("set up", attempt=ATTEMPT, **scheduling())


def train(batch):
    # The noise keeps the loss from reaching 0, after which no step would change the weights.
    loss = (forward(batch) - torch.randn(len(batch), 1)).square().mean()
    loss.backward()
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
    return loss


def warm_up():
    note("warm-up")
    train(torch.randn(4, 8))
    forward(torch.randn(4, 8)).sum().backward()  # It leaves gradients behind.


state = {"model": model, "optimizer": optimizer, "lr": schedule, "own": elaunch.PerRank([])}
job.restore(state, warm_up=warm_up if "warm-up" in STYLE else None)
note("restored", attempt=ATTEMPT, step=job.step, **scheduling())
for step in job.steps(STEPS or None):
    rank_fault(step, job)
    loss = train(torch.randn(4, 8))
    time.sleep(0 if STEPS else 0.05)
    note("step", step=step, attempt=ATTEMPT)
    if (FOLDER / "end").exists():
        job.stop()
    job.commit(state, loss=loss)
local = (getattr(each, "_local_tensor", each) for each in model.parameters())
weights = b"".join(each.detach().numpy().tobytes() for each in local)
note("end", step=job.step, digest=hashlib.sha256(weights).hexdigest())
