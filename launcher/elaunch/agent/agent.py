"""The agent's loop, and what outlasts an attempt. It has one thread, and knows nothing of Ray."""

import os
import socket
import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from elaunch.agent import environment, health_check
from elaunch.agent.health_check import NodeDevices
from elaunch.agent.output import AgentHost
from elaunch.agent.worker_group import WorkerGroup
from elaunch.forkserver import server
from elaunch.protocol import commands, events
from elaunch.protocol.commands import AgentCommand
from elaunch.protocol.events import AgentEvent
from elaunch.protocol.plan import NodeIdentity
from elaunch.snapshots.peers import Peers
from elaunch.snapshots.server import SnapshotServer
from elaunch.system.background_queue import console_queue
from elaunch.system.channel import Channel
from elaunch.system.event_loop import EventLoop

_BACKLOG_BYTES = 16 << 20


class Agent:
    def __init__(
        self,
        node: int,
        launcher: AgentHost,
        emit: Callable[[AgentEvent], None],
        peers: Peers,
        require_lease: Callable[[], None],
    ) -> None:
        plan = launcher.plan
        self.console = console_queue(launcher.show, _BACKLOG_BYTES)
        self.snapshot_server = SnapshotServer(node, plan, emit, peers, require_lease)
        self._node, self._plan, self._launcher = node, plan, launcher
        self._emit, self._peers = emit, peers
        self._forks: Channel[server.Reply] = Channel.connect(plan.forks_socket, server.Reply)
        self._loop = EventLoop()
        self._loop.add_reader(self._forks.fileno(), self._hear_fork_server)
        if signals := launcher.signals:
            self._loop.add_reader(signals.fileno(), lambda: self._hear_launcher(signals))
        self._worker_group: WorkerGroup | None = (
            None  # from an attempt's start until its processes are dead
        )
        self._ports: list[socket.socket] = []
        self._gpus = NodeDevices(plan)

    def submit(self, command: AgentCommand) -> None:
        """From any thread."""
        self._loop.call_soon(lambda: self._obey(command))

    def run(self) -> None:
        # The answer shows that whatever an earlier agent started here is dead.
        self._forks.send(server.KillAll())
        due = time.monotonic()
        while True:
            self._loop.run_once(due - time.monotonic())
            if time.monotonic() >= due:
                due = time.monotonic() + self._plan.nodes.report_interval
                self.snapshot_server.raise_if_dead()
                if self._worker_group:
                    self._worker_group.tick()
                else:
                    self._emit(events.Heartbeat(self._node, None, [], moves=0))

    def _obey(self, command: AgentCommand) -> None:
        match command:
            case commands.Start():
                self._start(command)
            case commands.CheckHealth():
                threading.Thread(target=self._check, args=(command,), daemon=True).start()
            case commands.ShowEntry():
                self._launcher.show(command.entry)
            case (
                commands.DropSnapshot()
                | commands.Upload()
                | commands.Commit()
                | commands.ReleaseSnapshot()
            ):
                self.snapshot_server.handle_command(command)
            case _ if self._worker_group and command.attempt == self._worker_group.attempt:
                self._obey_in_attempt(self._worker_group, command)

    def _obey_in_attempt(self, worker_group: WorkerGroup, command: AgentCommand) -> None:
        match command:
            case commands.Hold():
                worker_group.hold(command)
            case commands.StepOrder():
                worker_group.pass_on(command)
            case commands.Inspect():
                worker_group.inspect(command)
            case commands.ForwardSignal():
                self._forks.send(server.SignalAll(command.signal))
            case commands.Kill():
                self._forks.send(server.KillAll())
                worker_group.begin_survey()
            case commands.SnapshotGood():
                self.snapshot_server.handle_command(command)
                worker_group.settle(command.step)

    def _hear_launcher(self, signals: Channel[events.Signalled]) -> bool:
        for signalled in signals.available():
            self._emit(events.NodeDraining(self._node, signalled.number))
        return not signals.closed

    def _check(self, check: commands.CheckHealth) -> None:
        """Beside the loop, since a sick disk or driver may block it."""
        problem = health_check.problem_of(self._plan, self._gpus, self._peers, check)
        self._emit(events.HealthReport(self._node, problem))

    def _start(self, start: commands.Start) -> None:
        self.snapshot_server.begin_attempt(start)
        self._worker_group = worker_group = WorkerGroup(
            self._node,
            self._plan,
            start,
            self._loop,
            self.snapshot_server,
            self._gpus,
            self._emit,
            self.console.put,
        )
        for local_rank in range(self._plan.workers.per_node):
            spawn, descriptors = worker_group.add_worker(local_rank)
            self._forks.send(spawn, descriptors)
            for descriptor in descriptors:
                os.close(descriptor)
            self._hear_fork_server()  # or its answers would fill the socket

    def _hear_fork_server(self) -> None:
        for reply in self._forks.available():
            match reply:
                case server.Spawned() if self._worker_group:
                    self._worker_group.spawned(reply)
                case server.Reaped() if self._worker_group:
                    self._worker_group.reaped(reply)
                case server.AllGone():
                    self._clear()
        if self._forks.closed:
            raise ConnectionError("the fork server died, and its ranks with it")

    def _clear(self) -> None:
        news: list[AgentEvent] = []
        if self._worker_group:
            self._worker_group.close()
            news.append(events.WorkersStopped(self._node, self._worker_group.attempt))
            self._worker_group = None
        host, member = socket.gethostname(), self._plan.member or NodeIdentity()
        member = replace(member, devices=self._plan.hardware.devices)
        ports = self._renew_ports()
        news.append(events.NodeReady(self._node, host, self._plan.address, ports, member))

        def tell() -> None:
            for event in news:
                self._emit(event)

        # A snapshot that the ranks finished may still be on its way to being good.
        self.snapshot_server.end_attempt(then=tell)

    def _renew_ports(self) -> tuple[int, int]:
        """The new ones are taken before the old are let go, so that they differ."""
        old = self._ports
        self._ports = [environment.reserve_port(self._plan.address) for _ in range(2)]
        for holder in old:
            holder.close()
        store, coordinator = (holder.getsockname()[1] for holder in self._ports)
        return store, coordinator
