"""A small model on the API, with the ills that a loop can bring on itself.

POISON is a row that raises, NAN_ROW one that makes the gradient NaN, LEAK the MiB kept each step.
"""

import os
import sys
import time

import numpy as np
import torch
from script import RANK, note, rank_fault

import elaunch

POISON, NAN_ROW, LEAK = (int(os.environ.get(name, "-1")) for name in ("POISON", "NAN_ROW", "LEAK"))

job = elaunch.init("torch")
torch.manual_seed(0)
net = torch.nn.Linear(4, 4)
net.register_buffer("mask", torch.full((4, 4), -torch.inf).triu(1))
model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.Adam(model.parameters())
scaler = torch.amp.GradScaler("cpu")
state = job.restore({"model": model, "optimizer": optimizer, "scaler": scaler})
kept = []
for step, rows in zip(
    job.steps(int(sys.argv[1])), job.sampler(4000, 4, shuffle=False), strict=False
):
    happened = rank_fault(step, job)
    if POISON in rows:
        note("poison", step=step)
        raise IndexError(f"row {POISON} is bad")
    loss = model(torch.tensor(rows).reshape(-1, 1).expand(-1, 4).float().sin()).square().mean()
    loss = loss * (torch.inf if happened == "overflow" else 1)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    if NAN_ROW in rows or happened == "nan":
        net.weight.data[0, 0] = torch.nan
    if LEAK > 0 and RANK == 1:
        with job.phase("augment"):
            kept.append(np.ones(LEAK << 20, np.uint8))
            time.sleep(0.05)
    time.sleep(float(os.environ.get("PAUSE", "0")))
    note("step", step=step, rows=rows, kept=len(kept))
    job.commit(state, loss=loss)
note("end", weights=net.weight.tolist())
