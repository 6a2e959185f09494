"""Weights and Adam's moments that take a while to copy, with no work to hide the copy behind.

It trains until there is a file named `hold`. A later attempt notes what it restored, and waits.
"""

import sys
import time
from pathlib import Path

import device
import torch
from script import ATTEMPT, note, sleep_for_good
from sharing import ON_GPU, copy_as_from_a_device
from torch.optim.optimizer import register_optimizer_step_pre_hook

import elaunch

ELEMENTS = 1 << (24 if ON_GPU else 18)  # on a GPU, 768 MiB in all


def digest():
    moments = [
        each[name] for each in optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")
    ]
    return [each.detach().view(torch.int32).sum().item() for each in [*weights, *moments]]


copy_as_from_a_device("torch")
job = elaunch.init("torch")
assert job.device == device.DEVICE, job.device
if sys.argv[1:] == ["refuse-pinning"]:
    device.refuse_pinning()
weights = torch.nn.ParameterList(torch.randn(ELEMENTS, device=job.device) for _ in range(4))
for each in weights:
    each.grad = torch.randn_like(each)
optimizer = torch.optim.Adam(weights.parameters())
# elaunch's hook runs after the global ones that are older, and before the optimizer's own.
hooked = []
register_optimizer_step_pre_hook(lambda *_: hooked.append(time.monotonic()))
optimizer.register_step_pre_hook(lambda *_: hooked.append(time.monotonic()))
state, is_copying = job.restore({"w": weights, "optimizer": optimizer}), device.watch_side_streams()
if ATTEMPT:
    note("restored", step=job.step, digest=digest())

for step in job.steps(None):
    if Path("hold").exists():
        note("held")
        sleep_for_good()
    optimizer.step()
    time.sleep(0.05)
    facts = {"step": step + 1, "digest": digest(), "before_step": hooked[-1] - hooked[-2]}
    facts["slots"] = device.pinned_slots()
    device.synchronize()
    began = time.monotonic()
    job.commit(state)
    note("step", in_commit=time.monotonic() - began, copying=is_copying(), **facts)
