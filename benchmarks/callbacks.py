"""Trainer and Lightning with the callback, beside torchrun with the framework's own resume.

Each run first trains undisturbed, which gives its time for a step, with its saves. Then a rank is
killed every 20 s. The lost time is what those periods took beyond the steps by which the run got
further, at the pace of a run that never saves. Usage: callbacks.py [trainer] [lightning]
"""

import sys
import time

from launches import launched
from sizes import sized

PERIOD, KILLS = sized((20.0, 3), tiny=(1.0, 1))
INTERVALS = sized([5, 20, 60], tiny=[])
NEVER = 10**9


def measure(launcher: str, framework: str, every: int, kills: int) -> tuple[float, int]:
    """Return the seconds of a step, and the number of steps that the periods with kills added."""
    style = "api" if launcher == "elaunch" else "own"
    with launched(launcher, framework, style, every, "asleep", 0) as launch:
        calm = launch.wait_for(launch.steps)[0]["time"] + PERIOD / 2  # It has warmed up by then.
        start = calm + PERIOD
        for turn in range(kills + 1):
            time.sleep(max(0.0, start + turn * PERIOD - time.time()))
            if turn < kills:
                launch.wait_for(launch.kill_rank_one)
        steps = [step for step in launch.steps() if step["time"] <= start + kills * PERIOD]
    first, *_, last = [step for step in steps if calm <= step["time"] <= start]
    seconds = (last["time"] - first["time"]) / (last["step"] - first["step"])
    return seconds, steps[-1]["step"] - last["step"]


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
