"""Runs each case in a process of its own, within the budget, and sums up. command.py starts it."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tarfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil
from case import SLOWER, load_cases
from command import HERE, arguments, did_not_run

BUDGET = 510.0  # of nine minutes; the rest is for clearing up and packing
SIDE_BY_SIDE_SHARE = 0.5  # of the budget, so that slow cases cannot starve those that run alone
GRACE = 12.0  # for a case whose time is up to take the ranks' stacks and end them
SHORTEST = 15.0  # no case can pass in less
BULKY = {"cache", "compiled", "dcp", "extensions", "__pycache__"}

FOLDER = Path(os.environ["GPU_TESTS_FOLDER"])
BEGAN = float(os.environ["GPU_TESTS_BEGAN"])
STOPPED = threading.Event()


@dataclass(frozen=True)
class Result:
    name: str
    verdict: str  # ok, FAILED or NOT RUN
    seconds: float = 0.0
    reason: str = ""

    def __str__(self):
        line = f"{self.verdict:8}{self.name:32}{self.seconds:4.0f} s"
        return f"{line}\n        {self.reason[:300]}" if self.reason else line


def describe_machine(rehearse):
    """It also brings the frameworks into the page cache, before any case is timed."""
    os.environ["GPU_TESTS_DEVICE"] = "cpu" if rehearse else "cuda"
    if rehearse:
        os.environ.update(CUDA_VISIBLE_DEVICES="-1", JAX_PLATFORMS="cpu")
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        os.environ.pop("JAX_PLATFORMS", None)  # JAX must be free to fall back to the CPU
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.1"
    done = subprocess.run([sys.executable, HERE / "workloads/machine.py"], stdout=subprocess.PIPE)
    if done.returncode:
        did_not_run("torch, JAX or elaunch does not work here, as the error above shows")
    machine = json.loads(done.stdout.splitlines()[-1])
    os.environ["GPU_TESTS_UUID"] = machine.pop("uuid")
    return ", ".join(f"{name} {value}" for name, value in machine.items())


def run_case(case, end, slower):
    began = time.time()
    limit = min(case.limit * slower, end - began)
    if STOPPED.is_set() or limit < SHORTEST:
        reason = "the suite was stopped" if STOPPED.is_set() else "the budget was spent"
        return Result(case.name, "NOT RUN", reason=reason)
    folder = FOLDER / case.name
    folder.mkdir()
    with (folder / "case.txt").open("wb") as log:
        command = [sys.executable, HERE / "one_case.py", case.name, str(limit)]
        process = subprocess.Popen(
            command, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
        )
    while process.poll() is None and not STOPPED.is_set() and time.time() < began + limit + GRACE:
        time.sleep(0.1)
    if process.poll() is None:
        for each in [process, *psutil.Process(process.pid).children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                each.kill()
    if code := process.wait():
        failure = folder / "failure.txt"
        reason = failure.read_text() if failure.exists() else f"its process ended with {code}"
        result = Result(case.name, "FAILED", time.time() - began, reason)
    else:
        result = Result(case.name, "ok", time.time() - began)
    print(result)
    return result


def run_cases(cases, options):
    slower = SLOWER if options.rehearse else 1
    budget = options.budget or (float("inf") if options.rehearse else BUDGET)
    alone = [case for case in cases if case.alone]
    shared_end = BEGAN + budget * (SIDE_BY_SIDE_SHARE if alone else 1)
    with ThreadPoolExecutor(options.jobs or max(1, len(os.sched_getaffinity(0)) // 3)) as pool:
        # The longest first, so that none is left to run by itself at the end.
        shared = sorted((case for case in cases if not case.alone), key=lambda case: -case.limit)
        results = list(pool.map(lambda case: run_case(case, shared_end, slower), shared))
        results += [run_case(case, BEGAN + budget, slower) for case in alone]
        # Those that had no turn get what is left.
        waiting = [c for c, r in zip(shared, results, strict=False) if r.verdict == "NOT RUN"]
        results += pool.map(lambda case: run_case(case, BEGAN + budget, slower), waiting)
    by_name = {result.name: result for result in results}
    return [by_name[case.name] for case in cases]


def summary(machine, results, total, rehearse):
    good = sum(result.verdict == "ok" for result in results)
    files = [FOLDER / result.name / "figures.txt" for result in results]
    figures = [file.read_text().rstrip() for file in files if file.exists()]
    count = f"{good} of {len(results)} cases"
    if rehearse:
        verdict = f"ONLY A REHEARSAL on the CPU: {count} went through. No GPU test has passed."
    else:
        verdict = f"{'PASSED' if good == len(results) else 'FAILED'}: {count} passed on the GPU."
    if len(results) < total:
        verdict += f" {total - len(results)} more were not selected."
    took = f"It took {time.time() - BEGAN:.0f} s."
    return "\n".join([machine, "", *map(str, results), "", *figures, "", f"{verdict} {took}"])


def pack(out):
    """One small archive is easier to bring home from a rented machine than a tree."""

    def without_bulk(member):
        parts = Path(member.name).parts
        is_state = "checkpoints" in parts and member.isfile() and parts[-1] != "manifest.json"
        is_bulky = BULKY.intersection(parts) or is_state or member.name.endswith(".pt")
        return None if is_bulky else member

    with tarfile.open(out / "cases.tar.gz", "w:gz") as archive:
        archive.add(FOLDER, "cases", filter=without_bulk)


def main():
    options, every = arguments(), list(load_cases().values())
    if unknown := [word for word in options.names if not any(word in c.name for c in every)]:
        names = " ".join(case.name for case in every)
        print(f"no case is named like {unknown[0]}; there are: {names}", file=sys.stderr)
        return 2
    cases = [case for case in every if any(word in case.name for word in options.names or [""])]
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: STOPPED.set())
    machine = describe_machine(options.rehearse)
    print(machine)
    FOLDER.mkdir()
    options.out.mkdir(parents=True, exist_ok=True)
    results = run_cases(cases, options)
    failed = [result.name for result in results if result.verdict == "FAILED"]
    logs = (f"==== {name}\n{(FOLDER / name / 'case.txt').read_text()}" for name in failed)
    (options.out / "failures.txt").write_text("\n".join(logs))
    text = summary(machine, results, len(every), options.rehearse)
    (options.out / "summary.txt").write_text(text + "\n")
    print(f"\n==== The summary; failures.txt and cases.tar.gz are in {options.out}\n{text}")
    pack(options.out)
    return int(any(result.verdict != "ok" for result in results))


if __name__ == "__main__":
    sys.exit(main())
