"""Healthy and uneven: compiles, lone evaluations, slow saves, stalls and alarming log lines.

Rank 0 also works for a fifth of the time before it joins, and rank 1 uploads after its script ends.

Usage: irregular.py torch|jax|api END_TIME. The first two never import elaunch.
"""

import contextlib
import itertools
import random
import sys
import threading
import time

import numpy as np
from pauses import PAUSES, write_slowly
from script import DEVICE_ERROR, RANK, XLA_WARNING, compute_for, note

FLAVOUR, END = sys.argv[1], float(sys.argv[2])


def torch_steps():
    import torch

    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")
    net = torch.nn.Linear(8, 8)
    model = torch.nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)

    def train(stop):
        optimizer.zero_grad()
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
        flag = torch.tensor(float(stop))
        torch.distributed.all_reduce(flag)
        return bool(flag)

    def compile_anew(length):
        torch.compiler.reset()
        torch.compile(lambda x: [x := x.sin() + n for n in range(length)][-1], backend="aot_eager")(
            torch.ones(2)
        )

    return train, lambda: net(torch.ones(8)), compile_anew


def jax_steps():
    import jax
    from jax.experimental import multihost_utils

    jax.distributed.initialize()

    def compile_anew(length):
        jax.jit(lambda x: [x := jax.numpy.sin(x).sort() + n for n in range(length)][-1])(np.ones(2))

    def train(stop):
        return multihost_utils.process_allgather(np.float32(stop)).any()

    return train, lambda: jax.numpy.ones(3).sum(), compile_anew


class SlowToSave:
    def state_dict(self):
        if RANK == 1 and random.random() < 0.3:
            with spell("save"):
                time.sleep(random.uniform(5, 45))
        return {}

    def load_state_dict(self, state):
        pass


@contextlib.contextmanager
def spell(kind):
    began = time.monotonic()
    yield
    note("spell", kind=kind, seconds=time.monotonic() - began)


def upload():
    with spell("upload"):
        write_slowly(90)


if RANK == 0:
    with spell("tokenising"):
        compute_for((END - time.time()) / 5)
job, longest_stall = None, 0.0
if FLAVOUR == "api":
    import elaunch

    job = elaunch.init("torch")
    state = job.restore({"slow": SlowToSave()})
train, forward, compile_anew = jax_steps() if FLAVOUR == "jax" else torch_steps()
chance = random.Random(FLAVOUR)  # the same on every rank
pauses = itertools.cycle(PAUSES)
for _step in job.steps(None) if job else itertools.count():
    kind, rank, seconds = chance.randrange(120), chance.randrange(2), chance.uniform(5, 90)
    if rank == RANK and kind == 0:
        with spell("compile"):
            compile_anew(int(4 * seconds))
    elif rank == RANK and kind == 1:
        with spell("evaluation"), job.phase("eval") if job else contextlib.nullcontext():
            for _ in range(int(seconds)):
                forward()
                time.sleep(1)
    elif kind == 2:
        # A longer sleep would rightly meet the learned deadline.
        seconds = min(seconds, max(50, 4 * longest_stall)) if job else seconds
        longest_stall = max(longest_stall, seconds)
        if rank == RANK:
            with spell("stall"):
                time.sleep(seconds)
    elif kind == 4:
        name = next(pauses)
        if rank == RANK:
            with spell(name):
                PAUSES[name](seconds + 30)
    stop = train(time.time() > END)
    if rank == RANK and kind == 3:
        print(f"retried after: {DEVICE_ERROR}\nretried after: {XLA_WARNING}")
    for _ in range(3):
        train(False)
    time.sleep(chance.expovariate(5))
    if job:
        job.commit(state)
    if stop:
        break
if RANK == 1:
    threading.Thread(target=upload).start()
