"""How soon a fault is seen, and what watching costs a step, beside torchrun. Default settings.

Usage: detection.py [crash] [stalls] [cost]
"""

import contextlib
import functools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from sizes import sized

from elaunch.system.processes import is_exiting

PROGRAMS = Path(sys.executable).parent
SUBJECT = str(Path(__file__).with_name("detection_subject.py"))
LAUNCHERS = {
    "elaunch": [str(PROGRAMS / "elaunch"), "run.dir=run", "workers.per_node=2"],
    "torchrun": [str(PROGRAMS / "torchrun"), "--nproc-per-node=2", "--master-addr=127.0.0.1"],
}
CRASHES, STALLS, COST_ROUNDS = sized((9, 3, 3), tiny=(1, 1, 1))
FAULTS = sized(["frozen", "desync", "device"], tiny=["desync"])
FRAMEWORKS = sized(["torch", "jax"], tiny=["jax"])
TIMEOUT = sized(30.0, tiny=2.0)


@contextlib.contextmanager
def launched(launcher: str, *words: str) -> Iterator[tuple[Path, subprocess.Popen[bytes]]]:
    with tempfile.TemporaryDirectory() as name:
        folder, environment = Path(name), os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        with (folder / "output").open("wb") as output:
            command = [*LAUNCHERS[launcher], SUBJECT, *words]
            process = subprocess.Popen(
                command, cwd=folder, env=environment, stdout=output, stderr=output
            )
        try:
            yield folder, process
        finally:
            for file in folder.glob("pid-*") if process.poll() is None else ():
                if not is_exiting(pid := int(file.read_text())):
                    os.kill(pid, signal.SIGKILL)
            process.wait(120)


def seconds_until(condition: Callable[[], object], timeout: float, poll: float) -> float | None:
    began = time.monotonic()
    while not condition():
        if time.monotonic() - began > timeout:
            return None
        time.sleep(poll)
    return time.monotonic() - began


def pids(folder: Path) -> list[int]:
    """Once both ranks have come to the moment of the fault."""
    files = [folder / f"pid-{rank}" for rank in range(2)]
    if seconds_until(lambda: all(file.exists() for file in files), 120, 0.01) is None:
        raise SystemExit((folder / "output").read_text())
    return [int(file.read_text()) for file in files]


def incident(folder: Path) -> dict[str, Any]:
    command = [str(PROGRAMS / "elaunch"), "status", "run", "--json"]
    found: dict[str, Any] = json.loads(subprocess.check_output(command, cwd=folder))["incidents"][0]
    return found


def crash() -> None:
    print("| from SIGKILL of a rank to | median | slowest |\n| --- | --- | --- |")
    times: dict[str, list[float]] = {}
    for _ in range(CRASHES):
        for launcher in LAUNCHERS:
            with launched(launcher, "idle") as (folder, process):
                survivor, victim = pids(folder)
                time.sleep(1)  # until the start has died down
                killed = time.time()
                os.kill(victim, signal.SIGKILL)
                seconds = seconds_until(functools.partial(is_exiting, survivor), TIMEOUT, 0.0005)
                times.setdefault(f"{launcher} ending the other", []).append(seconds or TIMEOUT)
                if launcher == "elaunch":
                    process.wait()
                    verdict = incident(folder)["time"] - killed
                    times.setdefault("elaunch's verdict, with both gone", []).append(verdict)
    for name, each in times.items():
        print(f"| {name} | {statistics.median(each) * 1000:.0f} ms | {max(each) * 1000:.0f} ms |")


def stalls() -> None:
    print("| fault | elaunch, slowest | incident | torchrun |\n| --- | --- | --- | --- |")
    for fault in FAULTS:
        results = []
        for launcher in ["torchrun"] + ["elaunch"] * STALLS:
            with launched(launcher, fault) as (folder, process):
                other = pids(folder)[0]
                results.append(seconds_until(functools.partial(is_exiting, other), TIMEOUT, 0.01))
                if launcher == "elaunch":
                    process.wait(120)
                    found = incident(folder)
        peer, *ours = (f"{s:.1f} s" if s else f"not in {TIMEOUT:.0f} s" for s in results)
        print(f"| {fault} | {max(ours)} | {found['kind']}, ranks {found['ranks']} | {peer} |")


def cost() -> None:
    print("| a step of | torchrun | elaunch | with `commit` |\n| --- | --- | --- | --- |")
    for framework in FRAMEWORKS:
        contenders = [("torchrun", "plain"), ("elaunch", "plain"), ("elaunch", "api")]
        best = dict.fromkeys(contenders, float("inf"))
        for launcher, style in contenders * COST_ROUNDS:
            with launched(launcher, "cost", framework, style) as (folder, process):
                if process.wait():
                    raise SystemExit((folder / "output").read_text())
                best[launcher, style] = min(
                    best[launcher, style], float((folder / "cost").read_text())
                )
        base, *ours = (seconds * 1e6 for seconds in best.values())
        print(
            f"| {framework} | {base:.1f} µs | {' | '.join(f'{t - base:+.1f} µs' for t in ours)} |"
        )


if __name__ == "__main__":
    for part in (crash, stalls, cost):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
