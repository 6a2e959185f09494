"""The fork server: the parent of a node's ranks, and the one who makes sure that they are gone.

It has the user's environment and working directory, and imports neither Ray nor a framework. It
serves one agent at a time. When that agent or the launcher vanishes, it kills every rank and
everything that they started.

Usage: forkserver LISTENER_FD LIFELINE_FD warm|cold DEFAULTS_AS_JSON TARGET...
"""

import contextlib
import os
import signal
import socket
import sys
import time
from typing import NoReturn, TypeAlias

import msgspec

from elaunch import processes
from elaunch.channel import Channel, readable
from elaunch.events import Message
from elaunch.plan import JOB_VARIABLE
from elaunch.worker.spawning import PROGRAM, Forked, Spawn, enter_rank, with_local_rank
from elaunch.worker.warm.client import Cold, Template


class SignalAll(Message, frozen=True):
    signal: int


class KillAll(Message, frozen=True):
    pass


class Spawned(Message, frozen=True):
    rank: int
    pid: int
    news: list[str]


class Reaped(Message, frozen=True):
    rank: int
    code: int
    time: float
    by_us: bool


class AllGone(Message, frozen=True):
    pass


Request: TypeAlias = Spawn | SignalAll | KillAll
Reply: TypeAlias = Spawned | Reaped | AllGone


class _Starter:
    """Starts ranks from the template while there is one, and otherwise cold."""

    def __init__(self, target: list[str], template: Template | None) -> None:
        self._target, self._template = target, template

    def is_helper(self, pid: int) -> bool:
        """The template and its spares are in our session, which a rank leaves as it starts."""
        return self._template is not None and os.getsid(pid) == os.getsid(0)

    def start(self, request: Spawn, descriptors: list[int]) -> Forked:
        news = []
        if self._template:
            try:
                return self._template.spawn(request, descriptors)
            except Cold as reason:
                self._template.close()
                self._template = None  # its process goes with the attempt's
                news = [f"ranks start cold from now on: {reason}"]
        if (pid := os.fork()) == 0:
            _start_cold(request, descriptors, self._target)
        return Forked(pid, news)


class _Service:
    """For one agent, until it is gone."""

    def __init__(self, agent: Channel[Request], starter: _Starter) -> None:
        self.agent = agent
        self._starter = starter
        self._ranks: dict[int, int] = {}  # by pid

    def obey(self, request: Request) -> None:
        match request:
            case Spawn():
                self._spawn(request, self.agent.take_descriptors(4))
            case SignalAll():
                self._signal(request.signal)
            case KillAll():
                self.kill_all()
                self.agent.send(AllGone())

    def reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (waited := os.waitpid(-1, os.WNOHANG))[0]:
                self._report(*waited, time.time(), by_us=False)

    def kill_all(self) -> None:
        # A rank that is dying by itself must not be taken for one of our own kills.
        now, dying = time.time(), set(filter(processes.is_exiting, self._ranks))
        self._signal(signal.SIGKILL)
        for pid in list(self._ranks):
            os.kill(pid, signal.SIGKILL)  # it may be too young to have its own group
        for pid in list(self._ranks):
            status = os.waitpid(pid, 0)[1]
            ours = pid not in dying and os.waitstatus_to_exitcode(status) == -signal.SIGKILL
            self._report(pid, status, now, ours)
        processes.kill_children(spare=self._starter.is_helper)

    def _signal(self, number: int) -> None:
        for pid in self._ranks:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, number)

    def _report(self, pid: int, status: int, when: float, by_us: bool) -> None:
        if pid in self._ranks:  # otherwise an orphan that we adopted
            self.agent.send(
                Reaped(self._ranks.pop(pid), os.waitstatus_to_exitcode(status), when, by_us)
            )

    def _spawn(self, request: Spawn, descriptors: list[int]) -> None:
        forked = self._starter.start(request, descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        self._ranks[forked.pid] = request.rank
        self.agent.send(Spawned(request.rank, forked.pid, forked.news))


def _start_cold(request: Spawn, descriptors: list[int], target: list[str]) -> NoReturn:
    try:
        environment = enter_rank(request, descriptors)
        command = [*processes.python_command("elaunch.worker.boot"), *target]
        if target[0] == PROGRAM:
            # Its children could not tell these from descriptors of their own with those numbers.
            del environment[JOB_VARIABLE]
            for descriptor in descriptors[2:]:
                os.close(descriptor)
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
                signal.signal(number, signal.SIG_DFL)
            command = with_local_rank(target[1:], environment)
        os.execvpe(command[0], command, environment)
    except OSError as error:
        os.write(2, f"cannot start the rank: {error}\n".encode(errors="replace"))
    finally:
        os._exit(127)


def main() -> None:
    listener, lifeline = (socket.socket(fileno=int(word)) for word in sys.argv[1:3])
    for connection in (listener, lifeline):
        connection.set_inheritable(False)
    processes.adopt_orphans()
    processes.wake_when_orphaned()
    exits = processes.signal_socket([signal.SIGCHLD])
    mode, defaults, *target = sys.argv[3:]
    warm = Template(target, msgspec.json.decode(defaults), lifeline) if mode == "warm" else None
    starter = _Starter(target, warm)
    while lifeline not in readable([listener, lifeline]):
        service = _Service(Channel(listener.accept()[0], Request), starter)
        try:
            while not service.agent.closed:
                ready = readable([service.agent, exits, lifeline])
                if lifeline in ready:
                    return
                if exits in ready:
                    exits.recv(4096)
                    service.reap()
                for request in service.agent.available():
                    service.obey(request)
        finally:
            service.kill_all()
        service.agent.close()  # after an error it closes only at exit, when the log has the error


if __name__ == "__main__":
    main()
