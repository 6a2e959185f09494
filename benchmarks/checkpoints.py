"""Save time (synced), load time and extra memory, beside the other serializers.

Usage: python benchmarks/checkpoints.py [--folder DIR] [--rounds 5] [--large-gib 10]

Each measurement is a fresh process, and the contenders take turns. A process first saves and loads
a small state, so that imports and one-time set-up are not counted. Loading starts with the files
out of the page cache, and ends when every byte is in memory. Times are the best of the rounds, and
memory is the median.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from contenders import CONTENDERS
from sizes import sized

GIB = 1 << 30
STATE_BYTES = sized(GIB, tiny=1 << 20)


def peak_mib() -> float:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(action: Callable[[], object]) -> tuple[float, float, object]:
    """Seconds, MiB added at the peak, and the result."""
    Path("/proc/self/clear_refs").write_text("5")
    before, began = peak_mib(), time.perf_counter()
    result = action()
    return time.perf_counter() - began, peak_mib() - before, result


def each_file(folder: Path, action: Callable[[int], None]) -> None:
    for path in (*folder.rglob("*"), folder):
        descriptor = os.open(path, os.O_RDONLY)
        action(descriptor)
        os.close(descriptor)


def one_turn(name: str, arrays: int, size: int, folder: Path) -> dict[str, float]:
    contender, length = CONTENDERS[name], size // 4 // arrays
    folder.mkdir()
    state = contender.make(arrays, length)

    def save() -> None:
        contender.save(state, folder / "state")
        each_file(folder, os.fsync)

    save_seconds, save_mib, _ = measure(save)
    each_file(folder, lambda file: os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED))
    contender.overwrite_markers(state)
    load_seconds, load_mib, loaded = measure(lambda: contender.load(state, folder / "state"))
    if not contender.is_whole(loaded, arrays):
        raise SystemExit(f"{name} did not load what it saved")
    new_state = 0 if contender.in_place else arrays * length * 4 / 2**20
    figures = save_seconds, load_seconds, max(0, save_mib), max(0, load_mib - new_state)
    return dict(zip(("save", "load", "save_mib", "load_mib"), figures, strict=True))


def in_fresh_process(name: str, arrays: int, size: int, parent: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        command = [sys.executable, __file__, "--turn", name, str(arrays), str(size), folder]
        done = subprocess.run(command, capture_output=True, text=True)
    os.sync()  # so that the next contender does not pay for this one's deletion
    if done.returncode:
        raise SystemExit(f"{name} failed:\n{done.stderr[-2000:]}")
    figures: dict[str, float] = json.loads(done.stdout.splitlines()[-1])
    return figures


def compare(names: list[str], arrays: int, size: int, rounds: int, parent: Path) -> None:
    turns: dict[str, list[dict[str, float]]] = {name: [] for name in names}
    for _ in range(rounds):
        for name in names:
            turns[name].append(in_fresh_process(name, arrays, size, parent))
            print(name, turns[name][-1], file=sys.stderr)
    print(f"\n| {size / GIB:g} GiB as {arrays:,} arrays | save | load | extra MiB, save | load |")
    print("| --- | --- | --- | --- | --- |")
    for name, figures in turns.items():
        times = [f"{min(each[key] for each in figures):.2f} s" for key in ("save", "load")]
        memory = [statistics.median(f[key] for f in figures) for key in ("save_mib", "load_mib")]
        print(f"| {name} | {' | '.join(times)} | {memory[0]:,.0f} | {memory[1]:,.0f} |", flush=True)


def main() -> None:
    if sys.argv[1:2] == ["--turn"]:
        name, arrays, size, folder = sys.argv[2:]
        one_turn(name, 2, 1 << 16, Path(folder, "warm-up"))
        shutil.rmtree(Path(folder, "warm-up"))
        print(json.dumps(one_turn(name, int(arrays), int(size), Path(folder, "measured"))))
        return
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, default=Path.cwd(), help="on the disk to measure")
    parser.add_argument("--rounds", type=int, default=sized(5, tiny=1))
    parser.add_argument("--arrays", type=int, nargs="*", default=sized([16, 20_000], tiny=[16]))
    parser.add_argument("--only", nargs="+", default=list(CONTENDERS), choices=list(CONTENDERS))
    parser.add_argument(
        "--large-gib", type=int, default=sized(10, tiny=0), help="for elaunch alone; 0 skips it"
    )
    given = parser.parse_args()
    for arrays in given.arrays:
        compare(given.only, arrays, STATE_BYTES, given.rounds, given.folder)
    if given.large_gib:
        compare(["elaunch, torch"], 16, given.large_gib * GIB, min(given.rounds, 3), given.folder)


if __name__ == "__main__":
    main()
