"""Start-up, step time and recovery of an unchanged script, beside torchrun and Ray Train.

Usage: recovery.py [torch] [jax] [cuda]. `cuda` runs torch on GPUs, or on one that the ranks share.
"""

import statistics
import sys

from launches import Launch, launched
from sizes import sized

KILLS, ROUNDS, EVERY = *sized((5, 3), tiny=(1, 1)), 10
SETTLED, TIMED = sized((100, 300), tiny=(5, 5))  # steps


def after_kill(launch: Launch, settled: int = SETTLED) -> float:
    pid = launch.wait_for(launch.steps)[-1]["pid"]
    launch.wait_for(lambda: sum(step["pid"] == pid for step in launch.steps()) >= settled)
    killed = launch.kill_rank_one()
    assert killed
    new = launch.wait_for(
        lambda: [step for step in launch.steps() if step["pid"] != pid and step["time"] > killed]
    )
    return float(new[0]["time"] - killed)


def pace(launch: Launch) -> tuple[float, float]:
    launch.wait_for(lambda: len(launch.steps()) > SETTLED + TIMED)
    times = [step["time"] for step in launch.steps()]
    return times[0] - launch.began, (times[SETTLED + TIMED] - times[SETTLED]) / TIMED


def main(framework: str, device: str) -> None:
    paces: dict[str, list[tuple[float, float]]] = {"torchrun": [], "elaunch": []}
    for launcher in [*paces] * ROUNDS:
        with launched(launcher, framework, "own", EVERY, "busy", 0, device=device) as launch:
            paces[launcher].append(pace(launch))
    print(f"| {framework} | kill to next step | first step | a step |\n| --- | --- | --- | --- |")
    styles = {"torchrun": "own", "elaunch, cold": "own", "elaunch": "own"}
    if (framework, device) == ("torch", "cpu") and sized(True, tiny=False):
        styles["Ray Train"] = "ray"  # it runs no script unchanged
    for launcher, style in styles.items():
        with launched(launcher, framework, style, EVERY, "asleep", 0, device=device) as launch:
            recovery = statistics.median(after_kill(launch) for _ in range(KILLS))
        best = [min(figures) for figures in zip(*paces.get(launcher, []), strict=True)]
        rest = f"{best[0]:.1f} s | {best[1] * 1000:.1f} ms" if best else " | "
        print(f"| {launcher} | {recovery:.2f} s | {rest} |", flush=True)


if __name__ == "__main__":
    for word in sys.argv[1:] or ("torch", "jax"):
        main("torch", "cuda") if word == "cuda" else main(word, "cpu")
