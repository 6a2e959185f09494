"""The cost of monitoring to a run when every receiver hangs. Usage: monitoring.py [ROUNDS]

One rank sleeps 10 ms a step, commits ten metrics, and crashes once. It prints the time now and
then, and how late that reaches the console shows whether the launcher's loop is held up.
"""

import contextlib
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sizes import sized

from elaunch.journal import status
from elaunch.monitoring.tensorboard import TAGS_FILE

STEPS = sized(800, tiny=200)
JOB = f"""
import os, statistics, time
import elaunch

job = elaunch.init("jax")
state, ends = job.restore({{"count": 0}}), []
for step in job.steps({STEPS}):
    if step == 100 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        raise RuntimeError("for the webhook")
    time.sleep(0.01)
    if step % 10 == 0:
        print("now", time.time(), flush=True)
    job.commit(state, **{{f"m{{n}}": step for n in range(10)}})
    ends.append(time.perf_counter())
print("step", statistics.median(b - a for a, b in zip(ends, ends[1:])))
"""


def measure(hanging: bool) -> str:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "job.py").write_text(JOB)
        command = [sys.executable, "-m", "elaunch", "run.dir=run"]
        if hanging:
            silent = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            command += ["monitor.listen=0", "monitor.tensorboard=true"]
            command.append(f"monitor.webhook=http://127.0.0.1:{silent.getsockname()[1]}/hook")
        run = stack.enter_context(
            subprocess.Popen(
                [*command, "job.py"],
                cwd=folder,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
        )
        assert run.stdout
        lags, warnings = [], 0
        for line in run.stdout:
            if served := re.search(r"serving http://(.+):(\d+)/metrics", line):
                address = served[1], int(served[2])
                for _ in range(8):
                    stack.enter_context(socket.create_connection(address)).sendall(b"GET /met")
                _hang_the_disk(folder / "run")
            elif match := re.fullmatch(r"now ([\d.]+)\n", line):
                lags.append(time.time() - float(match[1]))
            elif match := re.fullmatch(r"step ([\d.]+)\n", line):
                step, trained = float(match[1]), time.monotonic()
            warnings += "does not answer" in line
        assert (run.wait(), warnings) == (0, 2 * hanging)
    return (
        f"median step {step * 1e3:.2f} ms, console lag {statistics.median(lags) * 1e3:.1f} ms "
        f"(at most {max(lags) * 1e3:.0f}), exit {time.monotonic() - trained:.1f} s after the loop"
    )


def _hang_the_disk(run_dir: Path) -> None:
    launch = status.read(run_dir).launch
    assert launch
    folder = run_dir / "tensorboard" / launch.run_id
    folder.mkdir(parents=True)
    os.mkfifo(folder / TAGS_FILE)  # opening it blocks for ever


if __name__ == "__main__":
    for _ in range(int(sys.argv[1]) if sys.argv[1:] else sized(3, tiny=1)):
        for hanging in (False, True):
            print(f"{'hanging' if hanging else 'off':8}{measure(hanging)}", flush=True)
