"""Criteo with the reference 2 GiB table: saved, killed, and resumed on another number of ranks.

Usage: python benchmarks/criteo.py [--folder DIR]

Prints the ranks' peak memory beside that of saving the same state with Flax msgpack, and what it
costs to go on from deep in a file. Needs the jax-recipes extra, and 12 GiB of memory and disk.
"""

import argparse
import contextlib
import gzip
import json
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
from checkpoints import measure
from launches import PROGRAMS
from sizes import sized

import elaunch
from elaunch.recipes.criteo.files import inspect_file
from elaunch.recipes.criteo.parsing import parse
from elaunch.recipes.criteo.stream import Position, TrainingStream
from elaunch.recipes.criteo.synthetic import day_of_clicks

MODEL, ROWS = sized(("reference", 1_000_000), tiny=("tiny", 50_000))
BATCH, SAVED_AT, STEPS = 512, 20, 40
ELAUNCH = str(PROGRAMS / "elaunch")
RECIPE = (
    *("+recipe=criteo", f"recipe.size={MODEL}", "recipe.data=day.gz", "recipe.held_out=held-out"),
    *(f"recipe.batch_size={BATCH}", "recipe.warmup_steps=10", f"recipe.eval_sample={BATCH}"),
)


def peak_mib(pid: int | str = "self") -> float:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def write_data(folder: Path) -> None:
    day = day_of_clicks(0, 50_000)
    with (folder / "day").open("wb") as plain, gzip.open(folder / "day.gz", "wb", 1) as packed:
        for _ in range(ROWS // 50_000):
            plain.write(day)
            packed.write(day)
    (folder / "held-out").write_bytes(day_of_clicks(1, 5000))


def report_reading(folder: Path) -> None:
    print("\n| file | MiB | reading up to a position | resuming there: median | slowest |")
    print("| --- | --- | --- | --- | --- |")
    for name in ("day", "day.gz"):
        files = [inspect_file(folder / name)]
        stream, positions = TrainingStream(files, 1000, Position()), []
        began = time.perf_counter()
        for step in range(0, ROWS // 1000 - 1, 37):
            stream.batch(step)
            positions.append(stream.position)
        reading, resumes = time.perf_counter() - began, []
        for position in positions[-15:]:
            began = time.perf_counter()
            batch = TrainingStream(files, 1000, position).batch(position.step)
            resumes.append(time.perf_counter() - began)
        times = " | ".join(
            f"{each:.3f} s" for each in (reading, statistics.median(resumes), max(resumes))
        )
        print(f"| {name} | {files[0].path.stat().st_size >> 20} | {times} |")
    seconds, _, _ = measure(lambda: [parse(batch) for _ in range(100)])
    print(f"\nparsing: {100 * 1000 / seconds:,.0f} rows a second", flush=True)


def train(folder: Path, name: str, *words: str, kill_when: Callable[[], bool] = bool) -> str:
    """Returns the output, with a last line of the ranks' peak resident memory."""
    output, peaks = folder / "output", dict[int, float]()
    with output.open("wb") as log:
        command = [ELAUNCH, *RECIPE, f"run.dir={name}", *words]
        launcher = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    killing = False
    while launcher.poll() is None and not killing:
        time.sleep(0.05)
        killing = kill_when()  # before the peaks are read, so that they include the save
        if not peaks and "training on" in output.read_text():
            status = subprocess.check_output([ELAUNCH, "status", folder / name, "--json"])
            peaks = {rank["pid"]: 0 for rank in json.loads(status)["ranks"]}
        for pid in peaks:
            with contextlib.suppress(OSError, IndexError):  # it has ended
                peaks[pid] = peak_mib(pid)
    if killing:
        family = psutil.Process(launcher.pid).children(recursive=True)
        launcher.kill()
        for process in (each for each in family if each.pid in peaks):
            with contextlib.suppress(psutil.Error):
                process.kill()
        launcher.wait()
        psutil.wait_procs(family, timeout=30)
    elif launcher.returncode or output.read_text().count("training on") > 1:  # or it restarted
        raise SystemExit(output.read_text()[-4000:])
    each = " + ".join(f"{peak:,.0f}" for peak in peaks.values())
    return f"{output.read_text()}\n{each} = {sum(peaks.values()):,.0f}"


def report_run(title: str, output: str) -> None:
    scores = re.findall(rf"step {STEPS}, held out .*: (.*)", output) or [""]
    print(f"| {title} | {output.splitlines()[-1]} | {scores[0]} |", flush=True)
    print(output, file=sys.stderr)


def report_training(folder: Path) -> None:
    def stored(name: str, step: int) -> Path:
        return folder / name / f"checkpoints/step-{step:08}"

    print(f"\n| run | peak MiB of the ranks | held out at step {STEPS} |\n| --- | --- | --- |")
    two, three, steps = "workers.per_node=2", "workers.per_node=3", f"recipe.steps={STEPS}"
    streamed = ("snapshot.memory=0", f"checkpoint.every={SAVED_AT}")
    saved = (stored("run", SAVED_AT) / "manifest.json").exists
    killed = train(folder, "run", two, *streamed, kill_when=saved)
    report_run(f"2 ranks: save at step {SAVED_AT}, then SIGKILL", killed)
    resumed = train(folder, "run", three, *streamed, steps)
    if f"resumed from step {SAVED_AT}" not in resumed:
        raise SystemExit(resumed)
    report_run(f"3 ranks: resume, and save at step {STEPS}", resumed)
    calm = train(folder, "calm", two, steps, f"checkpoint.every={STEPS}")
    report_run("2 ranks, undisturbed, with memory snapshots", calm)
    positions = [elaunch.load(stored(name, STEPS), subtree="position") for name in ("run", "calm")]
    if positions[0] != positions[1]:
        raise SystemExit("the resumed run ended at another row than the undisturbed one")
    shutil.rmtree(folder / "calm")

    print("\n| the same state, in one process | peak MiB | added by the save | seconds |")
    print("| --- | --- | --- | --- |", flush=True)
    command = [sys.executable, __file__, "--save", str(stored("run", STEPS)), str(folder)]
    subprocess.run(command, check=True)


def report_saving(checkpoint: str, folder: Path) -> None:
    from flax import serialization

    state = elaunch.load(checkpoint)
    savers: dict[str, Callable[[], object]] = {
        "`elaunch.save`": lambda: elaunch.save(state, folder / "saved"),
        "Flax msgpack": lambda: (folder / "msgpack").write_bytes(serialization.to_bytes(state)),
    }
    for name, save in savers.items():
        seconds, added, _ = measure(save)
        print(f"| {name} | {peak_mib():,.0f} | {added:,.0f} | {seconds:.1f} |", flush=True)


def main() -> None:
    if sys.argv[1:2] == ["--save"]:
        report_saving(sys.argv[2], Path(sys.argv[3]))
        return
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, default=Path.cwd(), help="for data and checkpoints")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=given.folder.absolute()) as name:
        write_data(Path(name))
        report_training(Path(name))
        report_reading(Path(name))


if __name__ == "__main__":
    main()
