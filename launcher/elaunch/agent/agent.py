"""The agent's event loop, and the state that outlives an attempt. It does not import Ray."""

import functools
import os
import socket
import threading
import time
from collections.abc import Callable
from typing import Protocol

from msgspec.structs import replace

from elaunch.agent import environment, health_check
from elaunch.agent.health_check import NodeDevices
from elaunch.agent.output import OutputRouter
from elaunch.agent.standby import StandbyGroup
from elaunch.agent.standby_monitor import NodeResources
from elaunch.agent.worker_group import WorkerGroup
from elaunch.agent.worker_starter import WorkerStarter
from elaunch.forkserver import server
from elaunch.protocol import commands, events
from elaunch.protocol.commands import AgentCommand
from elaunch.protocol.entries import Ended, Entry, Notice
from elaunch.protocol.events import AgentEvent, Output, Signalled
from elaunch.protocol.plan import LaunchPlan, NodeIdentity
from elaunch.snapshots.peers import Peers
from elaunch.snapshots.server import SnapshotServer
from elaunch.system import memory
from elaunch.system.background_queue import console_queue
from elaunch.system.channel import Channel
from elaunch.system.event_loop import EventLoop
from elaunch.system.file_queue import FileQueue, FileWrite

_BACKLOG_BYTES = 16 << 20


class AgentHost(Protocol):
    """What an agent needs from its node: a `LauncherLink`, or a `StandaloneHost` on Ray."""

    plan: LaunchPlan
    signals: Channel[Signalled] | None

    def show(self, message: Output | Entry) -> None: ...
    def write_file(self, write: FileWrite) -> None: ...  # must not block
    def on_lease_expired(self, notice: Notice) -> None: ...
    def close(self, ended: Ended) -> None: ...


class LauncherLink:
    """The agent's connection to its launcher, which shows and logs output and forwards signals."""

    def __init__(self, plan: LaunchPlan) -> None:
        self.plan = plan
        self.signals: Channel[Signalled] | None = Channel.connect(plan.console_socket, Signalled)
        self._channel = self.signals
        self._files = FileQueue(self._channel.send, "the launcher was too far behind")

    def write_file(self, write: FileWrite) -> None:
        self._files.put(write)

    def show(self, message: Output | Entry) -> None:
        self._channel.send(message)

    def on_lease_expired(self, notice: Notice) -> None:
        self._channel.send(notice)

    def close(self, ended: Ended) -> None:
        self._files.flush(None)
        if self.plan.identity and not self.plan.identity.is_head:
            self._channel.send(ended)


class Agent:
    """Carries out the supervisor's commands on one thread, and sends events through `emit`."""

    def __init__(
        self,
        node: int,
        host: AgentHost,
        emit: Callable[[AgentEvent], None],
        peers: Peers,
        require_lease: Callable[[], None],
    ) -> None:
        plan = host.plan
        self.console = console_queue(host.show, _BACKLOG_BYTES)
        self.snapshot_server = SnapshotServer(node, plan, emit, peers, require_lease)
        self._node, self._plan, self._host = node, plan, host
        self._emit, self._peers = emit, peers
        self._fork_server: Channel[server.Reply] = Channel.connect(plan.forks_socket, server.Reply)
        self._loop = EventLoop()
        self._loop.add_reader(self._fork_server.fileno(), self._read_fork_server)
        if signals := host.signals:
            self._loop.add_reader(signals.fileno(), lambda: self._read_signals(signals))
        # Set from an attempt's start until all of its processes are dead.
        self._workers: WorkerGroup | None = None
        self._standby: StandbyGroup | None = None  # set until it is dead or promoted
        self._discards = 0  # the `DiscardStandby` commands that wait for the standby to die
        self._ports: list[socket.socket] = []
        self._devices = NodeDevices(plan)
        self._resources = NodeResources(plan, self._devices, self.snapshot_server)
        memory.take_parents_oom_score()

    def submit(self, command: AgentCommand) -> None:
        """Queue a command for the loop. Any thread may call this."""
        if isinstance(command, commands.ShowEntry):
            # The run's end bypasses the loop, so it would be shown before an entry queued there.
            self._handle(command)
        else:
            self._loop.call_soon(lambda: self._handle(command))

    def run(self) -> None:
        # The reply shows that every process of an earlier agent on this node is dead.
        self._fork_server.send(server.KillAll())
        due = time.monotonic()
        while True:
            self._loop.run_once(due - time.monotonic())
            if time.monotonic() >= due:
                due = time.monotonic() + self._plan.nodes.report_interval
                self.snapshot_server.raise_if_dead()
                if self._standby:
                    self._standby.tick()
                if self._workers:
                    if self._standby and self._standby.is_ready:
                        self._workers.note_standby_settled()
                    self._workers.tick()
                else:
                    self._emit(events.Heartbeat(self._node, None, [], moves=0))

    def _handle(self, command: AgentCommand) -> None:
        match command:
            case commands.Start():
                self._start(command)
            case commands.PrepareStandby():
                self._prepare_standby(command)
            case commands.DiscardStandby():
                self._discard_standby(command)
            case commands.CheckHealth():
                threading.Thread(target=self._check_health, args=(command,), daemon=True).start()
            case commands.ShowEntry():
                self._host.show(command.entry)
            case (
                commands.DropSnapshot()
                | commands.FetchBackups()
                | commands.KeepSnapshots()
                | commands.AdoptSnapshot()
                | commands.Upload()
                | commands.Commit()
                | commands.ReleaseSnapshot()
            ):
                self.snapshot_server.handle_command(command)
            case _ if self._workers and command.attempt == self._workers.attempt:
                self._handle_in_attempt(self._workers, command)

    def _handle_in_attempt(self, workers: WorkerGroup, command: AgentCommand) -> None:
        match command:
            case commands.Hold():
                workers.hold(command)
            case commands.StepOrder():
                workers.forward_order(command)
            case commands.Inspect():
                workers.inspect(command)
            case commands.ForwardSignal():
                self._fork_server.send(server.SignalAll(command.signal))
            case commands.InterruptExit():
                workers.interrupt_exit(command)
            case commands.Kill():
                self._fork_server.send(server.KillAll())
                workers.begin_diagnostics()
                if self._standby:
                    self._standby.check_files()
            case commands.CheckStandbyRoom():
                check = command, workers, workers.set_up_bytes
                threading.Thread(target=self._check_room, args=check, daemon=True).start()
            case commands.SnapshotSettled():
                self.snapshot_server.handle_command(command)
                workers.set_snapshot_step(command.step)

    def _read_signals(self, signals: Channel[events.Signalled]) -> bool:
        for signalled in signals.available():
            self._emit(events.NodeDraining(self._node, signalled.number))
        return not signals.closed

    def _check_health(self, check: commands.CheckHealth) -> None:
        """Runs on its own thread, since a failing disk or driver may block it."""
        problem = health_check.first_problem(self._plan, self._devices, self._peers, check)
        self._emit(events.HealthReport(self._node, problem))

    def _check_room(
        self, check: commands.CheckStandbyRoom, workers: WorkerGroup, set_up_bytes: int
    ) -> None:
        """Runs on its own thread, as `_check_health` does."""
        node, attempt = self._node, check.attempt + 1
        # Assume that a standby needs no more memory than the running ranks.
        if shortage := self._resources.host_shortage(self.snapshot_server.rank_memory):
            self._loop.call_soon(workers.note_standby_settled)
            self._emit(events.StandbyDropped(node, attempt, "memory", shortage))
        else:
            limits = self._resources.limits(set_up_bytes, check.limits)
            self._emit(events.StandbyRoom(node, attempt, limits))

    def _start(self, start: commands.Start) -> None:
        self.snapshot_server.begin_attempt(start)
        plan, standby = self._plan, self._standby
        if promoted := (standby if start.promotes and standby and standby.is_ready else None):
            self._fork_server.send(server.PromoteStandby())
            promoted.promote()
            starter, self._standby = promoted.starter, None
        else:
            router = OutputRouter(plan, start, self.console.put, self._host.write_file)
            starter = WorkerStarter(plan, start, self._loop, router)
        node, snapshots = self._node, self.snapshot_server
        self._workers = workers = WorkerGroup(
            node, plan, start, self._loop, snapshots, self._devices, self._emit, starter
        )
        if promoted:
            workers.take_over(promoted.spawned, promoted.messages)
        elif start.promotes:  # New ranks could not join those of the other nodes.
            refusal = events.StandbyRefusal("it was lost just before its promotion", is_stale=True)
            rank = start.node_rank * plan.workers.per_node
            self._emit(events.RankReport(node, start.attempt, rank, refusal))
            if standby:
                standby.kill()
        else:
            self._spawn(starter, workers.watch)

    def _prepare_standby(self, prepare: commands.PrepareStandby) -> None:
        workers = self._workers
        if workers is None or workers.is_ending:
            self._emit(events.StandbyDropped(self._node, prepare.start.attempt, "ended", ""))
            return
        self._standby = standby = StandbyGroup(
            self._node,
            prepare,
            self._resources,
            self._loop,
            self._fork_server.send,
            workers,
            self._emit,
            self.console.put,
            self._host.write_file,
        )
        self._spawn(standby.starter, standby.watch)

    def _discard_standby(self, discard: commands.DiscardStandby) -> None:
        if self._standby:
            self._discards += 1
            if discard.is_stuck:
                self._standby.log_stacks_and_kill()
            else:
                self._standby.kill()
        else:
            self._emit(events.StandbyStopped(self._node))

    def _spawn(self, starter: WorkerStarter, watch: Callable[[int], None]) -> None:
        for local_rank in range(self._plan.workers.per_node):
            spawn, descriptors = starter.add_worker(local_rank)
            watch(spawn.rank)
            self._fork_server.send(spawn, descriptors)
            for descriptor in descriptors:
                os.close(descriptor)
            self._read_fork_server()  # otherwise its replies could fill the socket
            if spawn.rank_context.standby and (not self._standby or self._standby.is_dropped):
                return

    def _read_fork_server(self) -> None:
        for reply in self._fork_server.available():
            # A standby's rank may have exited just before the promotion reached the fork server.
            group = (getattr(reply, "is_standby", False) and self._standby) or self._workers
            match reply:
                case server.Spawned() if group:
                    group.on_spawned(reply)
                case server.Reaped() if group:
                    group.on_reaped(reply)
                case server.AllKilled():
                    self._finish_attempt()
                case server.StandbyKilled():
                    self._finish_standby()
        if self._fork_server.closed:
            raise ConnectionError("the fork server died, and its ranks with it")

    def _finish_standby(self) -> None:
        assert self._standby
        self._standby.close()
        if self._workers and self._workers.attempt < self._standby.attempt:
            self._workers.note_standby_settled()
        discards, self._discards, self._standby = self._discards, 0, None
        for _ in range(discards):
            self._emit(events.StandbyStopped(self._node))

    def _finish_attempt(self) -> None:
        """No worker is left. Report that, and that the node is ready for another attempt."""
        pending: list[AgentEvent] = []
        if self._workers:
            self._workers.close()
            pending.append(events.WorkersStopped(self._node, self._workers.attempt))
            self._workers = None
        host, identity = socket.gethostname(), self._plan.identity or NodeIdentity()
        devices, former_rank = self._plan.hardware.devices, self.snapshot_server.former_rank
        identity = replace(identity, devices=devices, former_rank=former_rank)
        ports, standby_ports = self._renew_ports()
        pending.append(
            events.NodeReady(self._node, host, self._plan.address, ports, identity, standby_ports)
        )

        def emit_pending() -> None:
            for event in pending:
                self._emit(event)

        # The ranks' last snapshot may still be being sealed, and must be reported first.
        finish = functools.partial(self.snapshot_server.end_attempt, emit_pending)
        if self._standby:
            self._standby.after_check(finish)
        else:
            finish()

    def _renew_ports(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """Reserve the ports of an attempt and of its standby, which differ from the last ones.

        The last ones stay reserved, because a standby may not be listening on its ports yet.
        """
        new = [environment.reserve_port(self._plan.address) for _ in range(4)]
        for holder in self._ports[: -len(new)]:
            holder.close()
        self._ports = [*self._ports[-len(new) :], *new]
        ports = [holder.getsockname()[1] for holder in new]
        return (ports[0], ports[1]), (ports[2], ports[3])
