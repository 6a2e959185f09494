"""The launcher's two children, the fork server and the supervisor, and their private folder."""

import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from elaunch import processes
from elaunch.agent.environment import lasting_defaults
from elaunch.channel import Channel
from elaunch.entries import Entry
from elaunch.errors import UsageError
from elaunch.events import Stacks
from elaunch.plan import Plan
from elaunch.supervisor import embedded
from elaunch.worker.spawning import PROGRAM

# Ray puts sockets about 70 bytes deep in this folder, and a socket's path may have 107.
_LONGEST_TEMP_DIR = 16


def make_node_dir() -> str:
    for parent in (tempfile.gettempdir(), "/tmp", "/var/tmp", "/dev/shm"):
        if len(os.fsencode(parent)) <= _LONGEST_TEMP_DIR and os.access(parent, os.W_OK):
            return tempfile.mkdtemp(prefix="elaunch-", dir=parent)
    raise UsageError(
        "found no writable temporary folder; set TMPDIR to one with a short path, like /tmp"
    )


def listen(path: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    listener.listen()
    return listener


class Children:
    def __init__(self, plan: Plan, target: list[str], variables: dict[str, str], log: Path) -> None:
        processes.adopt_orphans()
        self._plan, self._target, self._variables, self._log = plan, target, variables, log
        # Ours, so that it stays open for the agent while a dead fork server is replaced.
        self._listener = listen(plan.forks_socket)
        # Never written to: the fork server sees it close when this process dies, however it dies.
        self._lifeline, self._their_lifeline = socket.socketpair()
        self._fork_server = self._start_fork_server()
        ours, theirs = socket.socketpair()
        with theirs:
            self._supervisor = self._start(
                "elaunch.supervisor.main",
                [theirs],
                [],
                env=embedded.environment(Path(plan.node_dir)),
                cwd=plan.node_dir,
                stdin=subprocess.DEVNULL,
            )
        self.supervisor: Channel[Entry | Stacks] = Channel(ours, Entry | Stacks)
        self.supervisor.send(plan)

    def revive_fork_server(self) -> int | None:
        """Replace the fork server if it has died, and return its exit code if so."""
        code = self._fork_server.poll()
        if code is not None:
            processes.kill_children(spare=lambda pid: pid == self._supervisor.pid)
            if code < 0:  # one that fails by itself would only fail again
                self._fork_server = self._start_fork_server()
        return code

    def end(self) -> None:
        for child in (self._fork_server, self._supervisor):
            child.kill()
            child.wait()
        processes.kill_children()
        shutil.rmtree(self._plan.node_dir, ignore_errors=True)

    def _start_fork_server(self) -> subprocess.Popen[bytes]:
        sockets = [self._listener, self._their_lifeline]
        environment = os.environ | self._variables
        mode = "warm" if self._plan.restarts.warm and self._target[0] != PROGRAM else "cold"
        words = [mode, json.dumps(lasting_defaults(self._plan)), *self._target]
        return self._start("elaunch.worker.forkserver", sockets, words, env=environment)

    def _start(
        self, module: str, sockets: Sequence[socket.socket], words: list[str], **options: Any
    ) -> subprocess.Popen[bytes]:
        descriptors = [each.fileno() for each in sockets]
        # A scheduler may signal every process of a job at once.
        # The mask is inherited, down to Ray's own processes, and no handler can undo it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._plan.workers.signals)
        try:
            with self._log.open("ab") as log:
                return subprocess.Popen(
                    [*processes.python_command(module), *map(str, descriptors), *words],
                    pass_fds=descriptors,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                    **options,
                )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
