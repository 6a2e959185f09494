"""The fork server: the parent of a node's ranks, and the one who makes sure that they are gone.

It has the user's environment and working directory, and imports neither Ray nor a framework. It
serves one agent at a time. When that agent or the launcher vanishes, it kills every rank and
everything that they started.

Usage: forkserver LISTENER_FD LIFELINE_FD warm|cold DEFAULTS_AS_JSON TARGET...
"""

import contextlib
import os
import resource
import signal
import socket
import sys
import time
from typing import Any, NoReturn, TypeAlias

import msgspec

from elaunch.forkserver.programs import ProgramServer, ProgramTracker
from elaunch.forkserver.spawning import PROGRAM, Forked, Spawn, enter_rank, with_interpreter
from elaunch.forkserver.template_client import TemplateClient, TemplateGone
from elaunch.protocol.events import Message
from elaunch.protocol.plan import JOB_VARIABLE, with_local_rank
from elaunch.system import processes
from elaunch.system.channel import Channel, readable

_PROGRAM_INTERVAL = 0.1  # a program's Pythons are not our children, so no signal tells of their end


class SignalAll(Message, frozen=True):
    signal: int


class KillAll(Message, frozen=True):
    pass


class Spawned(Message, frozen=True):
    """For a program, it is sent again whenever another of its processes is the one to watch."""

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

    def __init__(self, target: list[str], template: TemplateClient | None, node_dir: str) -> None:
        self._target, self._template = target, template
        self.server = ProgramServer(f"{node_dir}/programs") if target[0] == PROGRAM else None
        self._users_file_limit = processes.raise_file_limit()

    def is_helper(self, pid: int) -> bool:
        """The template and its spares are in our session, which a rank leaves as it starts."""
        return self._template is not None and os.getsid(pid) == os.getsid(0)

    def start(self, request: Spawn, descriptors: list[int]) -> Forked:
        news = []
        if self._template:
            try:
                return self._template.spawn(request, descriptors)
            except TemplateGone as reason:
                self._template.close()
                self._template = None  # its process goes with the attempt's
                news = [f"ranks start cold from now on: {reason}"]
        if (pid := os.fork()) == 0:
            self._start_cold(request, descriptors)
        return Forked(pid, news)

    def _start_cold(self, request: Spawn, descriptors: list[int]) -> NoReturn:
        try:
            environment = enter_rank(request, descriptors)
            command = [*processes.python_command("elaunch.worker.boot"), *self._target]
            if self.server:
                # Its children could not tell these from their own descriptors with those numbers.
                del environment[JOB_VARIABLE]
                for descriptor in descriptors[2:]:
                    os.close(descriptor)
                environment |= self.server.variables(request.rank, environment)
                for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
                    signal.signal(number, signal.SIG_DFL)
                command = with_interpreter(with_local_rank(self._target[1:], environment))
            resource.setrlimit(resource.RLIMIT_NOFILE, self._users_file_limit)
            os.execvpe(command[0], command, environment)
        except OSError as error:
            os.write(2, f"cannot start the rank: {error}\n".encode(errors="replace"))
        finally:
            os._exit(127)


class _Service:
    """For one agent, until it is gone."""

    def __init__(self, agent: Channel[Request], starter: _Starter) -> None:
        self.agent = agent
        self._starter = starter
        self._ranks: dict[int, int] = {}  # by pid
        self._programs: dict[int, ProgramTracker] = {}  # by rank; one may outlast its first process
        self._watched: dict[int, int] = {}  # the pid that the agent has for each of those

    def wait(self, others: list[Any]) -> list[Any]:
        """Look after the programs meanwhile. Returns the sources that are ready."""
        server = self._starter.server
        sources = [self.agent, *others, *(server.sources() if server else ())]
        ready = readable(sources, _PROGRAM_INTERVAL if self._programs else None)
        if server:
            server.serve(ready, self._programs)
        return ready

    def follow_programs(self) -> None:
        for rank, program in list(self._programs.items()):
            if program.code is not None and program.is_over():
                self._tell_of_exit(rank, program.code, time.time(), by_us=False)
            elif (pid := program.watched_pid()) != self._watched[rank]:
                self._watched[rank] = pid
                self.agent.send(Spawned(rank, pid, []))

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
        self.follow_programs()
        waiting = self._programs.keys() - self._ranks.values()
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
        for rank, program in list(self._programs.items()):
            # One that was waiting for its Python had not ended by itself.
            ours = rank in waiting
            self._tell_of_exit(rank, -signal.SIGKILL if ours else program.code or 0, now, ours)

    def _signal(self, number: int) -> None:
        for program in self._programs.values():
            program.signal(number)
        for pid, rank in self._ranks.items():
            if rank not in self._programs:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(pid, number)

    def _report(self, pid: int, status: int, when: float, by_us: bool) -> None:
        if pid not in self._ranks:
            return  # an orphan that we adopted
        rank, code = self._ranks.pop(pid), os.waitstatus_to_exitcode(status)
        if rank in self._programs and not by_us:
            self._programs[rank].code = code
        else:
            self._tell_of_exit(rank, code, when, by_us)

    def _tell_of_exit(self, rank: int, code: int, when: float, by_us: bool) -> None:
        if program := self._programs.pop(rank, None):
            code = program.conclude(code, by_us)
            program.close()
        self.agent.send(Reaped(rank, code, when, by_us))

    def _spawn(self, request: Spawn, descriptors: list[int]) -> None:
        forked = self._starter.start(request, descriptors)
        if self._starter.server:
            self._programs[request.rank] = ProgramTracker(request, forked.pid, *descriptors[2:])
            self._watched[request.rank], descriptors = forked.pid, descriptors[:2]
        for descriptor in descriptors:
            os.close(descriptor)
        self._ranks[forked.pid] = request.rank
        self.agent.send(Spawned(request.rank, forked.pid, forked.news))


def main() -> None:
    listener, lifeline = (socket.socket(fileno=int(word)) for word in sys.argv[1:3])
    for connection in (listener, lifeline):
        connection.set_inheritable(False)
    processes.adopt_orphans()
    processes.wake_when_orphaned()
    exits = processes.signal_socket([signal.SIGCHLD])
    mode, defaults, *target = sys.argv[3:]
    warm = (
        TemplateClient(target, msgspec.json.decode(defaults), lifeline) if mode == "warm" else None
    )
    starter = _Starter(target, warm, os.path.dirname(listener.getsockname()))
    while lifeline not in readable([listener, lifeline]):
        service = _Service(Channel(listener.accept()[0], Request), starter)
        try:
            while not service.agent.closed:
                ready = service.wait([exits, lifeline])
                if lifeline in ready:
                    return
                if exits in ready:
                    exits.recv(4096)
                    service.reap()
                service.follow_programs()
                for request in service.agent.available():
                    service.obey(request)
        finally:
            service.kill_all()
        service.agent.close()  # after an error it closes only at exit, when the log has the error


if __name__ == "__main__":
    main()
