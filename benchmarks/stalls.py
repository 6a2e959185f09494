"""How long saving 1 GiB stalls training: a memory copy, elaunch, and DCP's `async_save`.

It starts itself under elaunch, where the three take turns in the same ranks.
"""

import mmap
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

SIZE, WARM_UPS, ROUNDS = 1 << 30, 3, 7
CASES = [(1, 16), (2, 16), (2, 1024)]  # ranks, which all hold the state, and arrays


def as_a_rank(arrays: int) -> None:
    import numpy as np
    import torch
    import torch.distributed.checkpoint as dcp

    import elaunch

    job, dist = elaunch.init("torch"), torch.distributed
    torch.manual_seed(0)
    state = job.restore({f"a{n}": torch.rand(SIZE // 4 // arrays) for n in range(arrays)})
    buffer = np.frombuffer(mmap.mmap(-1, SIZE), np.float32).reshape(arrays, -1)
    stalls: dict[str, list[float]] = {}

    def timed(name: str, work: Callable[[], Any]) -> Any:
        dist.barrier()
        began = time.perf_counter()
        result = work()
        dist.barrier()
        stalls.setdefault(name, []).append(time.perf_counter() - began)
        return result

    def copy() -> None:
        for row, tensor in zip(buffer, state.values(), strict=True) if job.rank == 0 else ():
            row[:] = tensor.numpy()

    for step in job.steps(None):
        timed("memory copy", copy)
        timed("async_save", lambda: dcp.async_save(state, checkpoint_id="dcp")).result()
        dist.barrier()
        shutil.rmtree("dcp", ignore_errors=True)
        timed("elaunch", lambda: job.commit(state))
        while not (job.run_dir / f"checkpoints/step-{step + 1:08d}/manifest.json").exists():
            time.sleep(0.05)
        time.sleep(0.5)  # for the pruning
        if step + 1 == WARM_UPS + ROUNDS:
            break
    if job.rank == 0:
        medians = (statistics.median(each[WARM_UPS:]) * 1000 for each in stalls.values())
        print(f"| {job.world_size} | {arrays} | {' | '.join(f'{m:.0f} ms' for m in medians)} |")


def main() -> None:
    print("| ranks | arrays | memory copy | `async_save` | elaunch |\n|" + " --- |" * 5, flush=True)
    for ranks, arrays in CASES:
        settings = [f"workers.per_node={ranks}", "checkpoint.every=1", "checkpoint.keep=1"]
        command = [Path(sys.executable).with_name("elaunch"), *settings, Path(__file__).resolve()]
        with tempfile.TemporaryDirectory() as folder:
            done = subprocess.run([*command, str(arrays)], cwd=folder, capture_output=True)
        if done.returncode:
            raise SystemExit(done.stderr.decode())
        print(done.stdout.decode(), end="", flush=True)


if __name__ == "__main__":
    as_a_rank(int(sys.argv[1])) if "RANK" in os.environ else main()
