"""Trainer and Lightning with the callback, beside torchrun with the framework's own resume.

A rank is killed every 20 s. The lost time is what such a period takes beyond the steps by which the
run got further, at the run's median time for a step. So it includes the saves. A step with no kill
is the mean of 15 s, in the best of three alternating launches; there torchrun never saves.
Usage: callbacks.py [trainer] [lightning]
"""

import itertools
import statistics
import sys
import time
from typing import Any

from launches import Launch, launched
from sizes import sized

PERIOD, KILLS = sized((20.0, 3), tiny=(1.0, 1))
WARM_UP, CALM, ROUNDS = sized((3.0, 15.0, 3), tiny=(0.0, 0.0, 1))
INTERVALS = sized([5, 20, 60], tiny=[])
NEVER = 10**9
STYLES = {"torchrun": "own", "elaunch": "api"}


def step_after(launch: Launch, moment: float) -> Any:
    time.sleep(max(0.0, moment - time.time()))
    return launch.wait_for(lambda: [step for step in launch.steps() if step["time"] > moment])[0]


def seconds_of_a_step(launcher: str, framework: str) -> float:
    with launched(launcher, framework, STYLES[launcher], NEVER, "asleep", 0) as launch:
        first = step_after(launch, step_after(launch, 0.0)["time"] + WARM_UP)
        last = step_after(launch, first["time"] + CALM)
    return float((last["time"] - first["time"]) / (last["step"] - first["step"]))


def seconds_lost(launcher: str, framework: str, every: int) -> float:
    with launched(launcher, framework, STYLES[launcher], every, "asleep", 0) as launch:
        step_after(launch, step_after(launch, 0.0)["time"] + 2 * WARM_UP)
        start = time.time()
        for turn in range(1, KILLS + 1):
            launch.wait_for(launch.kill_rank_one)
            time.sleep(max(0.0, start + turn * PERIOD - time.time()))
        steps = [step for step in launch.steps() if step["time"] <= start + KILLS * PERIOD]
    pace = statistics.median(b["time"] - a["time"] for a, b in itertools.pairwise(steps))
    kept = steps[-1]["step"] - [step for step in steps if step["time"] <= start][-1]["step"]
    return float(PERIOD - kept * pace / KILLS)


def main(words: list[str]) -> None:
    for framework in words or ["trainer", "lightning"]:
        print(f"| {framework} | saves | lost for each kill |\n|" + " --- |" * 3)
        for launcher, every in [*(("torchrun", each) for each in INTERVALS), ("elaunch", NEVER)]:
            saves = "default" if launcher == "elaunch" else f"every {every}"
            lost = seconds_lost(launcher, framework, every)
            print(f"| {launcher} | {saves} | {lost:.1f} s |", flush=True)
        rounds = [[seconds_of_a_step(each, framework) for each in STYLES] for _ in range(ROUNDS)]
        theirs, ours = (min(each) * 1000 for each in zip(*rounds, strict=True))
        print(f"a step: torchrun {theirs:.1f} ms, elaunch {ours:.1f} ms ({ours / theirs - 1:+.1%})")


if __name__ == "__main__":
    main(sys.argv[1:])
