"""The ranks of detection.py. Usage: idle | frozen | desync | device | cost FRAMEWORK plain|api"""

import itertools
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sizes import sized

RANK = int(os.environ["RANK"])
# A block lasts long enough to include the probe's periodic work.
BLOCKS, BLOCK_STEPS = sized((5, 20_000), tiny=(1, 100))


def fault(kind: str) -> None:
    import torch

    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters())
    for step in itertools.count():
        if step == 20:
            Path(f"new-{RANK}").write_text(str(os.getpid()))
            os.rename(f"new-{RANK}", f"pid-{RANK}")
            if kind == "idle":  # so that only its launcher can end the rank that survives
                time.sleep(600)
            elif RANK == 1 and kind == "frozen":
                os.kill(os.getpid(), signal.SIGSTOP)
            elif RANK == 1 and kind == "desync":
                torch.distributed.broadcast(torch.zeros(3), src=0)
            elif RANK == 1:
                print("CUDA error: an illegal memory access was encountered")
                time.sleep(600)
        model(torch.ones(8)).sum().backward()
        optimizer.step()
        time.sleep(0.02)


def torch_step() -> Callable[[], Any]:
    import torch

    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")
    torch.distributed.barrier()
    net, batch = torch.nn.Linear(1, 1), torch.ones(1)
    optimizer = torch.optim.SGD(net.parameters())

    def step() -> Any:
        optimizer.step()
        return net(batch)

    return step


def jax_step() -> Callable[[], Any]:
    import jax
    import numpy as np

    if not jax.distributed.is_initialized():
        address = os.environ.get("JAX_COORDINATOR_ADDRESS", "127.0.0.1:29501")
        jax.distributed.initialize(address, 2, RANK, cluster_detection_method="deactivate")
    everywhere = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "d"), jax.P())
    value = jax.make_array_from_process_local_data(everywhere, np.ones(1, np.float32))
    jitted = jax.jit(lambda x: ({"weights": x + 1}, x * 2))
    return lambda: jitted(value)[1].block_until_ready()


def cost(framework: str, style: str) -> None:
    job: Any = None
    if style == "api":
        import elaunch

        job = elaunch.init(framework)  # type: ignore[arg-type]
    step, marks = torch_step() if framework == "torch" else jax_step(), []
    total = (BLOCKS + 1) * BLOCK_STEPS
    for number in job.steps(total) if job else range(total):
        loss = step()
        if job:
            job.commit({}, loss=loss)
        if number % BLOCK_STEPS == 0:
            marks.append(time.perf_counter())
    if RANK == 0:
        best = min(end - start for start, end in itertools.pairwise(marks))
        Path("cost").write_text(str(best / BLOCK_STEPS))
    if framework == "torch":
        sys.modules["torch"].distributed.destroy_process_group()


if __name__ == "__main__":
    cost(*sys.argv[2:]) if sys.argv[1] == "cost" else fault(sys.argv[1])
