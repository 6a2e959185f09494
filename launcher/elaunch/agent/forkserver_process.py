"""Starts and restarts a node's fork server, for the launcher or a `StandaloneHost`."""

import json
import socket
import subprocess
from collections.abc import Mapping
from pathlib import Path

from elaunch.agent.environment import launch_defaults
from elaunch.forkserver.spawning import PROGRAM
from elaunch.protocol.plan import LaunchPlan
from elaunch.system.helper_processes import listen, start_helper


class ForkServerProcess:
    def __init__(
        self, plan: LaunchPlan, target: list[str], environment: Mapping[str, str], log: Path
    ) -> None:
        self._plan, self._target, self._environment, self._log = plan, target, environment, log
        # The parent owns the listener, so that it stays open while a dead fork server is replaced.
        self._listener = listen(plan.forks_socket)
        # Nothing is written to this socket. The fork server sees it close when its parent dies.
        self._lifeline, self._their_lifeline = socket.socketpair()
        self.process = self._start()

    def restart(self) -> None:
        self.process = self._start()

    def _start(self) -> subprocess.Popen[bytes]:
        plan, sockets = self._plan, [self._listener, self._their_lifeline]
        mode = "warm" if plan.restart.warm and self._target[0] != PROGRAM else "cold"
        words = [mode, json.dumps(launch_defaults(plan)), *self._target]
        return start_helper(
            "elaunch.forkserver.server",
            sockets,
            words,
            plan.run.signals,
            self._log,
            env=self._environment,
        )
