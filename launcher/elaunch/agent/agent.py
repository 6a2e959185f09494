"""The agent's loop. It runs on one thread and knows nothing of Ray."""

import functools
import os
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from elaunch import commands, events, run_folder
from elaunch.agent import environment, fitness, inspection
from elaunch.agent.gpus import Gpus
from elaunch.agent.guest import Guest
from elaunch.agent.launcher_link import LauncherLink
from elaunch.agent.loop import Loop
from elaunch.agent.monitor import Monitor
from elaunch.agent.pace import Pace
from elaunch.agent.peers import Peers
from elaunch.agent.routing import Router
from elaunch.agent.snapshots.keeper import Keeper
from elaunch.agent.worker import Worker, connect_worker
from elaunch.backlog import Backlog
from elaunch.channel import Channel
from elaunch.commands import AgentCommand
from elaunch.entries import Stint
from elaunch.events import AgentEvent, Position
from elaunch.plan import Member, Seat
from elaunch.worker import forkserver
from elaunch.worker.spawning import Spawn

# A processor may show a write to other cores a few nanoseconds late, so a rank's step could look
# older than its look at the hold. By this long after the hold, that is ruled out.
_SETTLE = 0.001
_SURVEY_WAIT = 0.5  # a sick disk costs this much of a restart, and then its evidence
_BACKLOG_BYTES = 16 << 20


class Agent:
    def __init__(
        self,
        node: int,
        host: LauncherLink | Guest,
        emit: Callable[[AgentEvent], None],
        peers: Peers,
        require_lease: Callable[[], None],
    ) -> None:
        self.console, plan = Backlog(host.show, _BACKLOG_BYTES), host.plan
        self.keeper = Keeper(node, plan, emit, peers, require_lease) if plan.keeper_socket else None
        self._node, self._plan, self._host, self._emit, self._peers = node, plan, host, emit, peers
        self._forks: Channel[forkserver.Reply] = Channel.connect(
            plan.forks_socket, forkserver.Reply
        )
        self._loop = Loop()
        self._loop.watch(self._forks.fileno(), self._hear_fork_server)
        if signals := host.signals:
            self._loop.watch(signals.fileno(), lambda: self._hear_launcher(signals))
        self._attempt: int | None = None
        self._workers: dict[int, Worker] = {}  # by rank
        self._measured: events.Relayed | None = None
        self._weighed: events.Weighed | None = None
        self._ports: list[socket.socket] = []
        self._gpus = functools.cache(Gpus)
        self._router: Router | None = None
        self._monitor: Monitor | None = None
        self._pace = Pace()
        self._started_ns = 0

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
                self._look_after_keeper()
                self._report()
                for worker in self._workers.values():
                    worker.log.flush_idle()

    def _from_monitor(self, event: AgentEvent) -> None:
        """Weights go out with the next report: each call through Ray costs milliseconds."""
        if isinstance(event, events.Weighed):
            self._weighed = event
        else:
            self._emit(event)

    def _look_after_keeper(self) -> None:
        if self.keeper:
            self.keeper.raise_if_dead()
            for worker in self._workers.values():
                worker.page.set_given_up(self.keeper.given_up)

    def _obey(self, command: AgentCommand) -> None:
        match command:
            case commands.Start():
                self._start(command)
            case commands.Check():
                threading.Thread(target=self._check, args=(command,), daemon=True).start()
            case commands.Show():
                self._host.show(command.entry)
            case commands.Drop() | commands.Upload() | commands.Commit() | commands.Release():
                assert self.keeper
                self.keeper.obey(command)
            case _ if command.attempt != self._attempt:
                pass
            case commands.Hold():
                for worker in self._workers.values():
                    worker.page.add_hold()
                time.sleep(_SETTLE)
                step = max(worker.page.position().step for worker in self._workers.values())
                self._report()
                self._emit(events.Held(self._node, command.attempt, command.round, step))
            case commands.Order():
                for worker in self._workers.values():
                    if not worker.exited:
                        worker.channel.send(command)
            case commands.Inspect():
                reply = functools.partial(
                    events.Inspected, self._node, command.attempt, command.round
                )
                inspection.begin(
                    self._workers, command.native, lambda found: self._emit(reply(found))
                )
            case commands.Forward():
                self._forks.send(forkserver.SignalAll(command.signal))
            case commands.Kill():
                self._forks.send(forkserver.KillAll())
                assert self._monitor
                self._monitor.survey()
            case commands.Settle() if self.keeper:
                self.keeper.obey(command)
                for worker in self._workers.values():
                    worker.page.set_snapshot_step(command.step)

    def _hear_launcher(self, signals: Channel[events.Signalled]) -> bool:
        for signalled in signals.available():
            self._emit(events.Going(self._node, signalled.number))
        return not signals.closed

    def _check(self, check: commands.Check) -> None:
        """Beside the loop, since a sick disk or driver may block it."""
        problem = fitness.problem_of(self._plan, Gpus(), self._peers, check.peers)
        self._emit(events.Checked(self._node, problem))

    def _start(self, start: commands.Start) -> None:
        plan, self._attempt = self._plan, start.attempt
        self._router = router = Router(plan, start, self.console.put)
        self._started_ns, self._pace = time.monotonic_ns(), Pace()
        if self.keeper:
            self.keeper.begin(start)
        self._monitor = Monitor(
            self._node, start.attempt, plan.diagnosis, self._gpus, self.keeper, self._from_monitor
        )
        defaults = environment.defaults(plan, start)
        for local_rank in range(plan.workers_per_node):
            error_file = router.error_file(local_rank)
            variables = environment.variables(plan, start, local_rank, error_file)
            rank = int(variables["RANK"])
            log = run_folder.log_of(Path(plan.run.dir), start.attempt, rank)
            show = functools.partial(router.write, local_rank)
            worker, theirs = connect_worker(rank, log, error_file, show, plan.diagnosis)
            self._workers[rank] = worker
            seat = Seat(
                plan.run,
                start.attempt,
                start.focus,
                plan.keeper_socket,
                plan.peers_socket,
                start.snapshot,
                start.period,
                plan.workers_per_node,
            )
            self._forks.send(Spawn(rank, seat, variables, defaults), theirs)
            for descriptor in theirs:
                os.close(descriptor)
            self._loop.watch(worker.channel.fileno(), functools.partial(self._relay, rank))
            for pipe in worker.pipes:
                self._loop.watch(pipe, functools.partial(worker.read_pipe, pipe))
            self._hear_fork_server()  # or its answers would fill the socket

    def _relay(self, rank: int) -> bool:
        assert self._attempt is not None
        channel = self._workers[rank].channel
        for message in channel.available():
            if isinstance(message, events.Answer):
                self._workers[rank].answers.put(message)
                continue
            relayed = events.Relayed(self._node, self._attempt, rank, message)
            if not isinstance(message, events.Measured):
                self._emit(relayed)
                continue
            # Metrics go out with the reports, so traffic does not grow with the rate of steps.
            if self._measured and isinstance(earlier := self._measured.message, events.Measured):
                merged = earlier.followed_by(message)
                relayed = events.Relayed(self._node, self._attempt, rank, merged)
            self._measured = relayed
        return not channel.closed

    def _hear_fork_server(self) -> None:
        for reply in self._forks.available():
            match reply:
                case forkserver.Spawned():
                    self._spawned(reply)
                case forkserver.Reaped():
                    self._reaped(reply)
                case forkserver.AllGone():
                    self._clear()
        if self._forks.closed:
            raise ConnectionError("the fork server died, and its ranks with it")

    def _spawned(self, reply: forkserver.Spawned) -> None:
        assert self._attempt is not None
        self._workers[reply.rank].pid = reply.pid
        for text in reply.news:
            said = events.Said(text, warning=False)
            self._emit(events.Relayed(self._node, self._attempt, reply.rank, said))
        pids = {rank: worker.pid for rank, worker in self._workers.items() if worker.pid}
        if len(pids) == self._plan.workers_per_node:
            self._emit(events.Started(self._node, self._attempt, pids))

    def _reaped(self, reply: forkserver.Reaped) -> None:
        assert self._attempt is not None
        worker = self._workers[reply.rank]
        worker.exited, worker.failed = True, reply.code != 0
        # Its last words come before the news of its death.
        self._relay(reply.rank)
        if reply.code > 0 and (recorded := worker.recorded_error(reply.time)):
            self._emit(events.Relayed(self._node, self._attempt, reply.rank, recorded))
        self._send_metrics()
        worker.drain_pipes()
        worker.log.flush()
        self._emit(
            events.Exited(
                self._node,
                self._attempt,
                reply.rank,
                reply.code,
                reply.time,
                reply.by_us,
                worker.page.position(),
                worker.log.last_lines(),
                str(worker.log.path),
                worker.log.clues.fresh(),
                worker.page.counts().collectives,
                self._stint() if reply.rank == 0 else None,
            )
        )

    def _clear(self) -> None:
        for worker in self._workers.values():
            for descriptor in (worker.channel.fileno(), *worker.pipes):
                self._loop.ignore(descriptor)
            worker.close()
        if self._router:
            self._router.close(failed=all(worker.failed for worker in self._workers.values()))
            self._router = None
        news: list[AgentEvent] = []
        if self._attempt is not None and self._monitor:
            self._monitor.wait_for_survey(_SURVEY_WAIT)
            news.append(events.Cleared(self._node, self._attempt))
        self._attempt, self._workers, self._monitor = None, {}, None
        # The new ports are taken before the old are let go, so that they differ.
        address = self._plan.address
        old, self._ports = self._ports, [environment.reserve_port(address) for _ in range(2)]
        for holder in old:
            holder.close()
        store, coordinator = (holder.getsockname()[1] for holder in self._ports)
        host, member = socket.gethostname(), self._plan.member or Member()
        news.append(events.NodeReady(self._node, host, address, (store, coordinator), member))

        def tell() -> None:
            for event in news:
                self._emit(event)

        # A snapshot that the ranks finished may still be on its way to being good.
        if self.keeper:
            self.keeper.end(then=tell)
        else:
            tell()

    def _report(self) -> None:
        # Counted first: a report may then show more than it has counted, but never less.
        counts = {rank: worker.page.counts() for rank, worker in self._workers.items()}
        live = {rank: worker for rank, worker in self._workers.items() if not worker.exited}
        positions = {rank: worker.position() for rank, worker in live.items()}
        if self._router:
            self._router.tick(ranks_got_going=any(at.stepping for at in positions.values()))
        groups: dict[Position, list[int]] = {}
        for rank, position in positions.items():
            groups.setdefault(position, []).append(rank)
        self._send_metrics()
        weighed, self._weighed = self._weighed, None
        if weighed:
            work = {rank: w.work() for rank, w in live.items() if positions[rank].stepping}
            self._emit(replace(weighed, work=work))
        self._emit(
            events.Observed(
                self._node,
                self._attempt,
                list(groups.items()),
                moves=sum(each.moves for each in counts.values()),
                activity=sum(each.beats + each.collectives for each in counts.values()),
                clues=tuple(clue for worker in live.values() for clue in worker.log.clues.fresh()),
                stint=self._stint(),
            )
        )
        if self._monitor and self._attempt is not None:
            self._monitor.ranks = {r: (w.pid, positions[r]) for r, w in live.items() if w.pid}
            stepping = {rank: counts[rank] for rank in live if positions[rank].stepping}
            if shares := self._pace.shares(stepping):
                self._emit(events.Paced(self._node, self._attempt, shares))

    def _stint(self) -> Stint | None:
        return self._workers[0].page.stint(self._started_ns) if 0 in self._workers else None

    def _send_metrics(self) -> None:
        if self._measured:
            self._emit(self._measured)
            self._measured = None
