"""Driving the real `elaunch` command from outside, and reading what its workloads noted."""

import contextlib
import itertools
import json
import os
import random
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
WORKLOADS = ROOT / "tests/workloads"
ELAUNCH = str(Path(sys.executable).with_name("elaunch"))
PATIENCE = 120


def workload(name):
    return str(WORKLOADS / f"{name}.py")


def environment(folder, **extra):
    """The user's environment, with nothing of this test process's own set-up."""
    inherited = {k: v for k, v in os.environ.items() if k != "JAX_NUM_CPU_DEVICES"}
    own = {"NOTES": folder / "notes", "XDG_CACHE_HOME": folder / "cache"}
    return inherited | {name: str(value) for name, value in (own | extra).items()}


def elaunch(*words, cwd, **env):
    """Run a command that ends by itself."""
    command = [ELAUNCH, *map(str, words)]
    options = {"capture_output": True, "text": True, "timeout": PATIENCE}
    return subprocess.run(command, cwd=cwd, env=environment(Path(cwd), **env), **options)


def notes(folder, what):
    path = folder / "notes/notes.jsonl"
    whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [note for note in map(json.loads, whole_lines) if note["what"] == what]


def wait_for(condition, explain=str):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out\n{explain()}"
        time.sleep(0.05)
    return result


def _own_ports():
    """Each xdist worker has its own block, below the ports that the kernel gives out."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    first = 20_000 + worker % 18 * 500
    return itertools.cycle(random.Random().sample(range(first, first + 500), 500))


_PORTS = _own_ports()


def free_port():
    """A port that stays free, although the process that is to use it takes seconds to start."""
    for port in itertools.islice(_PORTS, 500):
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("all of the tests' ports are in use")


def run_ranks(folder, world_size, *words, **env):
    """Run a script as a group of plain processes, with no launcher."""
    group = {"WORLD_SIZE": world_size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    group |= {"OMP_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": "lo"}
    with Launcher(folder) as launcher:
        command = [sys.executable, *words]
        ranks = [
            launcher.run(command, RANK=rank, LOCAL_RANK=rank, **group, **env)
            for rank in range(world_size)
        ]
        wait_for(lambda: None not in (codes := [r.process.poll() for r in ranks]) or any(codes))
        for rank in sorted(ranks, key=lambda rank: not rank.process.poll()):
            rank.finish()


class Running:
    """One started command, and every process seen below it."""

    def __init__(self, folder, command, log, env):
        self.folder, self._log = folder, log
        with log.open("wb") as file:
            self.process = subprocess.Popen(
                list(map(str, command)),
                cwd=folder,
                env=environment(folder, **env),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )
        self.family = set()

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def notes(self, what):
        return notes(self.folder, what)

    def status(self, run_dir="run"):
        return json.loads(elaunch("status", run_dir, "--json", cwd=self.folder).stdout)

    def blame(self):
        return [(each["kind"], each["ranks"], each["step"]) for each in self.status()["incidents"]]

    def until(self, condition):
        def met():
            over = self.process.poll() is not None
            self.look_around()
            result = condition()
            assert result or not over, f"it ended first:\n{self.output}"
            return result

        return wait_for(met, lambda: self.output)

    def finish(self, code=0):
        self.until(lambda: self.process.poll() is not None)
        assert self.process.returncode == code, self.output
        return self

    def look_around(self):
        if self.process.poll() is None:
            with contextlib.suppress(psutil.Error):
                self.family.update(psutil.Process(self.process.pid).children(recursive=True))
        return self.family

    def alive(self):
        return [process for process in self.family if is_alive(process)]

    def for_each(self, call):
        """Returns `call`'s result for each live process. Some, such as spare ranks, come and go."""
        results = {}
        for process in filter(is_alive, self.look_around()):
            with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                results[process] = call(process)
        return results

    def named(self, words):
        """The live processes with these words in their command, the oldest first."""
        commands = self.for_each(psutil.Process.cmdline)
        found = [process for process, command in commands.items() if words in " ".join(command)]
        return sorted(found, key=lambda process: (process.create_time(), process.pid))

    def signal_all(self, number):
        """As Slurm does. The launcher is last."""
        self.for_each(lambda process: process.send_signal(number))
        self.process.send_signal(number)

    def kill_all(self):
        self.look_around()
        self.process.kill()
        self.process.wait()
        # The supervisor clears up after a killed launcher, so it gets the chance.
        psutil.wait_procs(self.alive(), timeout=2)
        for process in self.alive():
            with contextlib.suppress(psutil.Error):
                process.kill()


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


class Launcher:
    """Starts commands in one folder, and leaves none of them running."""

    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self.folder = folder
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for running in self._started:
            running.kill_all()

    def run(self, command, **env):
        log = self.folder / f"output-{time.time_ns()}.txt"
        self._started.append(Running(self.folder, command, log, env))
        return self._started[-1]

    def start(self, *words, **env):
        return self.run([ELAUNCH, "run.dir=run", *words], **env)
