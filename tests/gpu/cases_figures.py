"""The benchmarks, cut short. A case fails if it gets no figure, and never for the figure itself."""

import statistics
from pathlib import Path

import recovery
import stalls
from case import ON_GPU, case, figure
from launches import launched

DEVICE = "cuda" if ON_GPU else "cpu"
KILLS, SETTLED = 3, 20
MIB, ROUNDS = (512 if ON_GPU else 16), 3


@case(limit=90, alone=True, each=["elaunch", "torchrun"])
def recovery_under(_, launcher):
    words = ("own", recovery.EVERY, "asleep", 0)
    with launched(launcher, "torch", *words, device=DEVICE, folder=Path.cwd()) as launch:
        seconds = [recovery.after_kill(launch, SETTLED) for _ in range(KILLS)]
    figure(
        f"Recovery under {launcher}, from a kill to the next step of two {DEVICE} ranks: "
        f"{statistics.median(seconds):.2f} s (of {', '.join(f'{s:.2f}' for s in seconds)})"
    )


@case(limit=60, alone=True, each=["torch", "ddp", "jax"])
def snapshot_stall(_, kind):
    framework, ranks = {"torch": ("torch", 1), "ddp": ("torch", 2), "jax": ("jax", 1)}[kind]
    trial = stalls.Trial(framework, DEVICE, ranks, arrays=16, mib=MIB, rounds=ROUNDS)
    medians = stalls.measure(trial, Path.cwd())
    shown = ", ".join(f"{name} {seconds * 1000:.0f} ms" for name, seconds in medians.items())
    figure(f"Stall for {MIB} MiB in {framework} on {ranks} {DEVICE} rank(s): {shown}")
