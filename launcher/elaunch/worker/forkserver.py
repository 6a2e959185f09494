"""The fork server: the parent of a node's ranks, and the one who makes sure that they are gone.

It has the user's environment and working directory, and imports neither Ray nor a framework. It
serves one agent at a time. When that agent or the launcher vanishes, it kills every rank and
everything that they started.

Usage: forkserver LISTENER_FD LIFELINE_FD COMMAND...
"""

import contextlib
import os
import select
import signal
import socket
import sys
import time
from typing import Any, NoReturn, TypeAlias

import msgspec

from elaunch import processes
from elaunch.channel import Channel
from elaunch.events import Message
from elaunch.plan import JOB_VARIABLE, Seat


class Spawn(Message, frozen=True):
    """Comes with four descriptors: standard output, standard error, the page and the channel."""

    rank: int
    seat: Seat
    environment: dict[str, str]
    defaults: dict[str, str]  # for variables that the user has not set


class SignalAll(Message, frozen=True):
    signal: int


class KillAll(Message, frozen=True):
    pass


class Spawned(Message, frozen=True):
    rank: int
    pid: int


class Reaped(Message, frozen=True):
    rank: int
    code: int
    time: float
    by_us: bool


class AllGone(Message, frozen=True):
    pass


Request: TypeAlias = Spawn | SignalAll | KillAll
Reply: TypeAlias = Spawned | Reaped | AllGone


class _Session:
    def __init__(self, agent: Channel[Request], command: list[str]) -> None:
        self.agent = agent
        self._command = command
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
        processes.kill_children()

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
        pid = os.fork()
        if pid == 0:
            _become_rank(request, descriptors, self._command)
        for descriptor in descriptors:
            os.close(descriptor)
        self._ranks[pid] = request.rank
        self.agent.send(Spawned(request.rank, pid))


def _become_rank(request: Spawn, descriptors: list[int], command: list[str]) -> NoReturn:
    try:
        stdout, stderr, page, channel = descriptors
        os.dup2(stdout, 1)
        os.dup2(stderr, 2)
        os.setsid()  # out of reach of the terminal's Ctrl-C, and killable as a group
        processes.die_with_parent()
        for descriptor in (page, channel):
            os.set_inheritable(descriptor, True)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        seat = msgspec.structs.replace(request.seat, page=page, channel=channel)
        environment = {**request.defaults, **os.environ, **request.environment}
        environment[JOB_VARIABLE] = msgspec.json.encode(seat).decode()
        words = [word.replace("${local_rank}", environment["LOCAL_RANK"]) for word in command]
        os.execve(words[0], words, environment)
    except OSError as error:
        os.write(2, f"cannot start the rank: {error}\n".encode(errors="replace"))
    finally:
        os._exit(127)


def main() -> None:
    listener, lifeline = (socket.socket(fileno=int(word)) for word in sys.argv[1:3])
    for connection in (listener, lifeline):
        connection.set_inheritable(False)
    processes.adopt_orphans()
    exits = processes.signal_socket([signal.SIGCHLD])
    while lifeline not in select.select([listener, lifeline], [], [])[0]:
        session = _Session(Channel(listener.accept()[0], Request), sys.argv[3:])
        try:
            while not session.agent.closed:
                sources: list[Any] = [session.agent, exits, lifeline]
                ready = select.select(sources, [], [])[0]
                if lifeline in ready:
                    return
                if exits in ready:
                    exits.recv(4096)
                    session.reap()
                for request in session.agent.available():
                    session.obey(request)
        finally:
            session.kill_all()
            session.agent.close()


if __name__ == "__main__":
    main()
