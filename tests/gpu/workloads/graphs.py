"""An unchanged script that, after a few ordinary steps, only replays a CUDA graph."""

import time

import torch
import torch.distributed as dist
from device import BACKEND, DEVICE, captured, synchronize
from script import note
from sharing import share_the_gpu

SECONDS = 25

share_the_gpu()
model = torch.nn.Linear(8, 8).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
count = torch.zeros(1, device=DEVICE)
dist.init_process_group(BACKEND)
for _ in range(3):
    model(torch.ones(8, device=DEVICE)).sum().backward()
    # It fills the flight recorder, whose events must not be queried during the capture.
    dist.all_reduce(model.weight.grad)
    optimizer.step()
    count.add_(1)
synchronize()
time.sleep(1)  # for torch's own watchdog to be done with those events

count.zero_()
replay, replays, end = captured(lambda: count.add_(1)), 0, time.monotonic() + SECONDS
while time.monotonic() < end:
    replay()
    replays += 1
    time.sleep(0.05)
note("end", replays=replays, counted=count.item())
dist.destroy_process_group()
