"""The agent's loop, and what outlasts an attempt. It has one thread, and knows nothing of Ray."""

import os
import socket
import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from elaunch import commands, events
from elaunch.agent import environment, fitness
from elaunch.agent.crew import Crew
from elaunch.agent.gpus import Gpus
from elaunch.agent.guest import Guest
from elaunch.agent.launcher_link import LauncherLink
from elaunch.agent.loop import Loop
from elaunch.agent.peers import Peers
from elaunch.agent.snapshots.keeper import Keeper
from elaunch.backlog import Backlog
from elaunch.channel import Channel
from elaunch.commands import AgentCommand
from elaunch.events import AgentEvent
from elaunch.plan import Member
from elaunch.worker import forkserver

_BACKLOG_BYTES = 16 << 20


class Agent:
    def __init__(
        self,
        node: int,
        launcher: LauncherLink | Guest,
        emit: Callable[[AgentEvent], None],
        peers: Peers,
        require_lease: Callable[[], None],
    ) -> None:
        plan = launcher.plan
        self.console = Backlog(launcher.show, _BACKLOG_BYTES)
        self.keeper = Keeper(node, plan, emit, peers, require_lease)
        self._node, self._plan, self._launcher = node, plan, launcher
        self._emit, self._peers = emit, peers
        self._forks: Channel[forkserver.Reply] = Channel.connect(
            plan.forks_socket, forkserver.Reply
        )
        self._loop = Loop()
        self._loop.watch(self._forks.fileno(), self._hear_fork_server)
        if signals := launcher.signals:
            self._loop.watch(signals.fileno(), lambda: self._hear_launcher(signals))
        self._crew: Crew | None = None  # from an attempt's start until its processes are dead
        self._ports: list[socket.socket] = []
        self._gpus = Gpus(plan)

    def submit(self, command: AgentCommand) -> None:
        """From any thread."""
        self._loop.soon(lambda: self._obey(command))

    def run(self) -> None:
        # The answer shows that whatever an earlier agent started here is dead.
        self._forks.send(forkserver.KillAll())
        due = time.monotonic()
        while True:
            self._loop.turn(due - time.monotonic())
            if time.monotonic() >= due:
                due = time.monotonic() + self._plan.nodes.report_interval
                self.keeper.raise_if_dead()
                if self._crew:
                    self._crew.tick()
                else:
                    self._emit(events.Observed(self._node, None, [], moves=0))

    def _obey(self, command: AgentCommand) -> None:
        match command:
            case commands.Start():
                self._start(command)
            case commands.Check():
                threading.Thread(target=self._check, args=(command,), daemon=True).start()
            case commands.Show():
                self._launcher.show(command.entry)
            case commands.Drop() | commands.Upload() | commands.Commit() | commands.Release():
                self.keeper.obey(command)
            case _ if self._crew and command.attempt == self._crew.attempt:
                self._obey_in_attempt(self._crew, command)

    def _obey_in_attempt(self, crew: Crew, command: AgentCommand) -> None:
        match command:
            case commands.Hold():
                crew.hold(command)
            case commands.Order():
                crew.pass_on(command)
            case commands.Inspect():
                crew.inspect(command)
            case commands.Forward():
                self._forks.send(forkserver.SignalAll(command.signal))
            case commands.Kill():
                self._forks.send(forkserver.KillAll())
                crew.begin_survey()
            case commands.Settle():
                self.keeper.obey(command)
                crew.settle(command.step)

    def _hear_launcher(self, signals: Channel[events.Signalled]) -> bool:
        for signalled in signals.available():
            self._emit(events.Going(self._node, signalled.number))
        return not signals.closed

    def _check(self, check: commands.Check) -> None:
        """Beside the loop, since a sick disk or driver may block it."""
        problem = fitness.problem_of(self._plan, self._gpus, self._peers, check)
        self._emit(events.Checked(self._node, problem))

    def _start(self, start: commands.Start) -> None:
        self.keeper.begin(start)
        self._crew = crew = Crew(
            self._node,
            self._plan,
            start,
            self._loop,
            self.keeper,
            self._gpus,
            self._emit,
            self.console.put,
        )
        for local_rank in range(self._plan.workers_per_node):
            spawn, descriptors = crew.add_worker(local_rank)
            self._forks.send(spawn, descriptors)
            for descriptor in descriptors:
                os.close(descriptor)
            self._hear_fork_server()  # or its answers would fill the socket

    def _hear_fork_server(self) -> None:
        for reply in self._forks.available():
            match reply:
                case forkserver.Spawned() if self._crew:
                    self._crew.spawned(reply)
                case forkserver.Reaped() if self._crew:
                    self._crew.reaped(reply)
                case forkserver.AllGone():
                    self._clear()
        if self._forks.closed:
            raise ConnectionError("the fork server died, and its ranks with it")

    def _clear(self) -> None:
        news: list[AgentEvent] = []
        if self._crew:
            self._crew.close()
            news.append(events.Cleared(self._node, self._crew.attempt))
            self._crew = None
        host, member = socket.gethostname(), self._plan.member or Member()
        member = replace(member, devices=self._plan.hardware.devices)
        ports = self._renew_ports()
        news.append(events.NodeReady(self._node, host, self._plan.address, ports, member))

        def tell() -> None:
            for event in news:
                self._emit(event)

        # A snapshot that the ranks finished may still be on its way to being good.
        self.keeper.end(then=tell)

    def _renew_ports(self) -> tuple[int, int]:
        """The new ones are taken before the old are let go, so that they differ."""
        old = self._ports
        self._ports = [environment.reserve_port(self._plan.address) for _ in range(2)]
        for holder in old:
            holder.close()
        store, coordinator = (holder.getsockname()[1] for holder in self._ports)
        return store, coordinator
