"""How long saving 1 GiB stalls training: a memory copy, elaunch, and DCP's `async_save`.

It starts itself under elaunch, where the three take turns in the same ranks.
Usage: stalls.py [cuda]. There the copy is from the GPU, and JAX is measured too.
"""

import dataclasses
import json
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

from launches import ELAUNCH, share_gpu
from sizes import sized

WARM_UPS, ROUNDS, STATE_MIB = sized((3, 7, 1024), tiny=(1, 1, 8))
# The numbers of ranks, which all hold the state, and of arrays.
CASES = sized([(1, 16), (1, 20_000), (2, 16), (2, 1024), (2, 20_000)], tiny=[(1, 16)])


@dataclasses.dataclass(frozen=True)
class Trial:
    framework: str
    device: str
    ranks: int  # on a GPU, they share it
    arrays: int
    mib: int = STATE_MIB
    rounds: int = ROUNDS

    @property
    def length(self) -> int:
        """Of each array of 32-bit floats."""
        return (self.mib << 20) // 4 // self.arrays


class Stopwatch:
    def __init__(self, meet: Callable[[], object]) -> None:
        self.seconds: dict[str, list[float]] = {}
        self._meet = meet

    def time(self, name: str, work: Callable[[], Any]) -> Any:
        self._meet()
        began = time.perf_counter()
        result = work()
        self._meet()
        self.seconds.setdefault(name, []).append(time.perf_counter() - began)
        return result


def with_torch(job: Any, trial: Trial) -> tuple[Any, Stopwatch, Callable[[], None]]:
    """The state, the stopwatch, and what gives the others their turn."""
    import torch
    import torch.distributed.checkpoint as dcp

    dist, shape = torch.distributed, (trial.arrays, trial.length)
    group = dist.new_group(backend="gloo")  # so that a barrier leaves the device alone
    saving_group = dist.new_group(backend="gloo")  # the save's thread runs beside the barriers
    torch.manual_seed(0)
    state = {f"a{n}": torch.rand(trial.length).to(trial.device) for n in range(trial.arrays)}
    state, watch = job.restore(state), Stopwatch(lambda: dist.barrier(group))
    if trial.device == "cuda":
        buffer = torch.empty(shape, pin_memory=True)
    else:
        buffer = torch.frombuffer(mmap.mmap(-1, trial.mib << 20), dtype=torch.float32)
        buffer = buffer[: trial.arrays * trial.length].view(shape)

    def copy() -> None:
        for row, tensor in zip(buffer, state.values(), strict=True) if job.rank == 0 else ():
            if tensor.is_cpu:
                row.numpy()[:] = tensor.numpy()  # on one thread
            else:
                row.copy_(tensor)

    def save() -> Any:
        return dcp.async_save(state, checkpoint_id="dcp", process_group=saving_group)

    def others() -> None:
        watch.time("memory copy", copy)
        watch.time("async_save", save).result()
        dist.barrier(group)
        shutil.rmtree("dcp", ignore_errors=True)

    return state, watch, others


def with_jax(job: Any, trial: Trial) -> tuple[Any, Stopwatch, Callable[[], None]]:
    import jax

    keys = jax.random.split(jax.random.key(0), trial.arrays)
    state = {f"a{n}": jax.random.uniform(key, (trial.length,)) for n, key in enumerate(keys)}
    state, watch = job.restore(state), Stopwatch(lambda: jax.block_until_ready(state))

    def others() -> None:
        # An array keeps its host copy, so each contender gets new ones.
        state.update(jax.tree.map(lambda array: array + 1, state))
        watch.time("memory copy", lambda: jax.device_get(state))
        state.update(jax.tree.map(lambda array: array + 1, state))

    return state, watch, others


def as_a_rank(trial: Trial) -> None:
    import elaunch

    if trial.device == "cuda":
        share_gpu(int(os.environ["RANK"]))
    job = elaunch.init("torch" if trial.framework == "torch" else "jax")
    assert trial.device in str(job.device).lower(), job.device
    state, watch, others = {"torch": with_torch, "jax": with_jax}[trial.framework](job, trial)
    for step in job.steps(WARM_UPS + trial.rounds + 1):
        if step == WARM_UPS + trial.rounds:
            break  # a loop's last commit would wait for the write
        others()
        watch.time("elaunch", lambda: job.commit(state))
        while not (job.run_dir / f"checkpoints/step-{step + 1:08d}/manifest.json").exists():
            time.sleep(0.05)
        time.sleep(0.5)  # for the pruning
    if job.rank == 0:
        medians = {name: statistics.median(each[WARM_UPS:]) for name, each in watch.seconds.items()}
        Path("medians.json").write_text(json.dumps(medians))


def measure(trial: Trial, folder: Path) -> dict[str, float]:
    """The median stall of each contender, in seconds."""
    settings = ["run.dir=run", f"workers.per_node={trial.ranks}", "restart.max=0"]
    settings += ["checkpoint.every=1", "checkpoint.keep=1"]
    variables = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    if trial.device == "cuda":
        gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        variables = {"CUDA_VISIBLE_DEVICES": ",".join([gpu] * trial.ranks)}
        settings.append("workers.virtual_local_rank=true")
    script = [str(Path(__file__).resolve()), json.dumps(dataclasses.asdict(trial))]
    with (folder / "output").open("wb") as output:
        command, env = [*ELAUNCH, *settings, *script], os.environ | variables
        if subprocess.call(command, cwd=folder, env=env, stdout=output, stderr=output):
            raise SystemExit((folder / "output").read_text()[-4000:])
    medians: dict[str, float] = json.loads((folder / "medians.json").read_text())
    return medians


def main(device: str = "cpu") -> None:
    trials = [Trial("torch", device, ranks, arrays) for ranks, arrays in CASES]
    trials += [Trial("jax", device, 1, 16)] * (device == "cuda")
    print("| | ranks | arrays | memory copy | `async_save` | elaunch |\n|" + " --- |" * 6)
    for trial in trials:
        with tempfile.TemporaryDirectory() as folder:
            medians = measure(trial, Path(folder))
        found = map(medians.get, ("memory copy", "async_save", "elaunch"))
        cells = " | ".join("" if each is None else f"{each * 1000:.0f} ms" for each in found)
        print(f"| {trial.framework} | {trial.ranks} | {trial.arrays} | {cells} |", flush=True)


if __name__ == "__main__":
    as_a_rank(Trial(**json.loads(sys.argv[1]))) if "RANK" in os.environ else main(*sys.argv[1:])
