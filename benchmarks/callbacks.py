"""Trainer and Lightning with the callback, beside torchrun with the framework's own resume.

Each run first trains undisturbed, which gives its time for a step, with its saves. Then a rank is
killed every 20 s. The lost time is what those periods took beyond the steps by which the run got
further, at the pace of a run that never saves. Usage: callbacks.py [trainer] [lightning]
"""

import sys
import time
from typing import Any

from launches import Launch, launched
from sizes import sized

PERIOD, KILLS = sized((20.0, 3), tiny=(1.0, 1))
INTERVALS = sized([5, 20, 60], tiny=[])
NEVER = 10**9


def step_after(launch: Launch, moment: float) -> Any:
    time.sleep(max(0.0, moment - time.time()))
    return launch.wait_for(lambda: [step for step in launch.steps() if step["time"] > moment])[0]


def measure(launcher: str, framework: str, every: int, kills: int) -> tuple[float, int]:
    """Return the seconds of a step, and the number of steps that the periods with kills added."""
    style = "api" if launcher == "elaunch" else "own"
    with launched(launcher, framework, style, every, "asleep", 0) as launch:
        first = step_after(launch, step_after(launch, 0.0)["time"] + PERIOD / 2)  # warmed up
        last = step_after(launch, first["time"] + PERIOD)
        start = time.time()
        before = [step for step in launch.steps() if step["time"] <= start][-1]
        for turn in range(1, kills + 1):
            launch.wait_for(launch.kill_rank_one)
            time.sleep(max(0.0, start + turn * PERIOD - time.time()))
        after = [step for step in launch.steps() if step["time"] <= start + kills * PERIOD][-1]
    seconds = (last["time"] - first["time"]) / (last["step"] - first["step"])
    return seconds, after["step"] - before["step"]


def main(words: list[str]) -> None:
    for framework in words or ["trainer", "lightning"]:
        print(f"| {framework} | saves | a step | lost for each kill |\n|" + " --- |" * 4)
        pace, _ = measure("torchrun", framework, NEVER, 0)
        print(f"| torchrun | never | {pace * 1000:.1f} ms | |", flush=True)
        for launcher, every in [*(("torchrun", each) for each in INTERVALS), ("elaunch", NEVER)]:
            seconds, steps = measure(launcher, framework, every, KILLS)
            saves = "default" if launcher == "elaunch" else f"every {every}"
            step = f"{seconds * 1000:.1f} ms ({seconds / pace - 1:+.1%})"
            print(
                f"| {launcher} | {saves} | {step} | {PERIOD - steps * pace / KILLS:.1f} s |",
                flush=True,
            )


if __name__ == "__main__":
    main(sys.argv[1:])
