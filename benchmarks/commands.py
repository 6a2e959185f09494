"""How long the quick commands, and the refusals of bad input, take. Usage: commands.py RUN_DIR"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sizes import sized

ELAUNCH = Path(sys.executable).with_name("elaunch")
ROUNDS = sized(9, tiny=1)


def main(run_dir: str) -> None:
    commands = {
        "--help": (["--help"], 0),
        "status RUN_DIR": (["status", os.path.abspath(run_dir)], 0),
        "a misspelt setting": (["+recipe=librispeech", "workers.per_nod=2"], 2),
        "an empty data folder": (["+recipe=librispeech", "recipe.data=."], 2),
        "an unwritable folder": (["+recipe=librispeech", "run.dir=/proc/run"], 2),
    }
    print("| `elaunch` | median | slowest |\n| --- | --- | --- |")
    for name, (words, code) in commands.items():
        seconds = []
        for _ in range(ROUNDS):
            with tempfile.TemporaryDirectory() as folder:
                began = time.perf_counter()
                done = subprocess.run([ELAUNCH, *words], cwd=folder, capture_output=True, text=True)
                seconds.append(time.perf_counter() - began)
            if done.returncode != code:
                raise SystemExit(f"{name} exited {done.returncode}:\n{done.stderr}")
        print(f"| {name} | {statistics.median(seconds):.2f} s | {max(seconds):.2f} s |")


if __name__ == "__main__":
    main(*sys.argv[1:])
