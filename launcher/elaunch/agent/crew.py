"""The workers that a node has in one attempt, and what the supervisor is told of them.

It lives on the agent's loop.
"""

import functools
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from elaunch import commands, events, run_folder
from elaunch.agent import environment, inspection
from elaunch.agent.gpus import Gpus
from elaunch.agent.loop import Loop
from elaunch.agent.monitor import Monitor
from elaunch.agent.pace import Pace
from elaunch.agent.routing import Router
from elaunch.agent.snapshots.keeper import Keeper
from elaunch.agent.worker import Worker, connect_worker
from elaunch.entries import Stint
from elaunch.events import AgentEvent, Output, Position, RankMessage
from elaunch.exits import BAD_INPUT
from elaunch.plan import Plan, Seat
from elaunch.worker import forkserver
from elaunch.worker.spawning import Spawn

# A processor may show a write to other cores a few nanoseconds late, so a rank's step could look
# older than its look at the hold. By this long after the hold, that is ruled out.
_SETTLE = 0.001
_SURVEY_WAIT = 0.5  # a sick disk costs this much of a restart, and then its evidence


class Crew:
    def __init__(
        self,
        node: int,
        plan: Plan,
        start: commands.Start,
        loop: Loop,
        keeper: Keeper,
        gpus: Gpus,
        emit: Callable[[AgentEvent], None],
        show: Callable[[Output], None],
    ) -> None:
        self.attempt = start.attempt
        self._node, self._plan, self._start = node, plan, start
        self._loop, self._keeper, self._emit = loop, keeper, emit
        self._workers: dict[int, Worker] = {}  # by rank
        self._started_ns, self._pace = time.monotonic_ns(), Pace()
        self._router = Router(plan, start, show)
        self._defaults = environment.defaults(plan, start)
        # These two go out with the next report: each call through Ray costs milliseconds.
        self._measured: tuple[int, events.Measured] | None = None  # with its rank
        self._weighed: events.Weighed | None = None
        self._monitor = Monitor(node, self.attempt, plan.diagnosis, gpus, keeper, self._monitored)

    def add_worker(self, local_rank: int) -> tuple[Spawn, list[int]]:
        """Returns the request for its process, and descriptors to send with that and then close."""
        plan, start = self._plan, self._start
        error_file = self._router.error_file(local_rank)
        variables = environment.variables(plan, start, local_rank, error_file)
        rank = int(variables["RANK"])
        log = run_folder.log_of(Path(plan.run.dir), start.attempt, rank)
        show = functools.partial(self._router.write, local_rank)
        worker, theirs = connect_worker(rank, log, error_file, show, plan.diagnosis)
        self._workers[rank] = worker
        self._loop.watch(worker.channel.fileno(), functools.partial(self._hear, rank))
        for pipe in worker.pipes:
            self._loop.watch(pipe, functools.partial(worker.read_pipe, pipe))
        seat = Seat(
            run=plan.run,
            attempt=start.attempt,
            focus=start.focus,
            keeper=plan.keeper_socket,
            peers=plan.peers_socket,
            snapshot=start.snapshot,
            period=start.period,
            per_node=plan.workers_per_node,
        )
        return Spawn(rank, seat, variables, self._defaults), theirs

    def close(self) -> None:
        """Every process is dead."""
        for worker in self._workers.values():
            for descriptor in (worker.channel.fileno(), *worker.pipes):
                self._loop.ignore(descriptor)
            worker.close()
        self._router.close(failed=all(worker.exit_code for worker in self._workers.values()))
        self._monitor.wait_for_survey(_SURVEY_WAIT)

    # The supervisor's commands

    def hold(self, hold: commands.Hold) -> None:
        for worker in self._workers.values():
            worker.page.add_hold()
        time.sleep(_SETTLE)
        step = max(worker.page.position().step for worker in self._workers.values())
        self.report()
        self._emit(events.Held(self._node, self.attempt, hold.round, step))

    def pass_on(self, order: commands.Order) -> None:
        for worker in self._live().values():
            worker.channel.send(order)

    def inspect(self, inspect: commands.Inspect) -> None:
        reply = functools.partial(events.Inspected, self._node, self.attempt, inspect.round)
        inspection.begin(self._live(), inspect.native, lambda found: self._emit(reply(found)))

    def settle(self, step: int) -> None:
        for worker in self._workers.values():
            worker.page.set_snapshot_step(step)

    def begin_survey(self) -> None:
        self._monitor.survey()

    # The fork server's news

    def spawned(self, reply: forkserver.Spawned) -> None:
        self._workers[reply.rank].pid = reply.pid
        for text in reply.news:
            self._relay(reply.rank, events.Said(text, warning=False))
        pids = {rank: worker.pid for rank, worker in self._workers.items() if worker.pid}
        if len(pids) == self._plan.workers_per_node:
            self._emit(events.Started(self._node, self.attempt, pids))

    def reaped(self, reply: forkserver.Reaped) -> None:
        worker = self._workers[reply.rank]
        worker.exit_code = reply.code
        # Its last words come before the news of its death.
        self._hear(reply.rank)
        if reply.code > 0 and (recorded := worker.recorded_error(reply.time)):
            self._relay(reply.rank, recorded)
        self._send_metrics()
        worker.drain_pipes()
        worker.log.flush()
        exited = events.Exited(
            node=self._node,
            attempt=self.attempt,
            rank=reply.rank,
            code=reply.code,
            time=reply.time,
            by_us=reply.by_us,
            position=worker.page.position(),
            last_lines=worker.log.last_lines(),
            log=str(worker.log.path),
            clues=worker.log.clues.fresh(),
            collectives=worker.page.counts().collectives,
            stint=self._stint() if reply.rank == 0 else None,
        )
        self._emit(exited)

    # Reports

    def tick(self) -> None:
        for worker in self._workers.values():
            worker.page.set_given_up(self._keeper.given_up)
        self.report()
        for worker in self._workers.values():
            worker.log.flush_idle()

    def report(self) -> None:
        # Counted first: a report may then show more than it has counted, but never less.
        counts = {rank: worker.page.counts() for rank, worker in self._workers.items()}
        live = self._live()
        positions = {rank: worker.position() for rank, worker in live.items()}
        stepping = [rank for rank, position in positions.items() if position.stepping]
        self._router.tick(ranks_got_going=bool(stepping))
        groups: dict[Position, list[int]] = {}
        for rank, position in positions.items():
            groups.setdefault(position, []).append(rank)
        self._send_metrics()
        weighed, self._weighed = self._weighed, None
        if weighed:
            self._emit(replace(weighed, work={rank: live[rank].work() for rank in stepping}))
        observed = events.Observed(
            self._node,
            self.attempt,
            list(groups.items()),
            moves=sum(each.moves for each in counts.values()),
            activity=sum(each.activity for each in counts.values()),
            clues=tuple(clue for worker in live.values() for clue in worker.log.clues.fresh()),
            stint=self._stint(),
        )
        self._emit(observed)
        self._monitor.ranks = {r: (w.pid, positions[r]) for r, w in live.items() if w.pid}
        if shares := self._pace.shares({rank: counts[rank] for rank in stepping}):
            self._emit(events.Paced(self._node, self.attempt, shares))

    def _hear(self, rank: int) -> bool:
        """False once the worker can say no more."""
        worker = self._workers[rank]
        for message in worker.channel.available():
            if isinstance(message, events.Answer):
                worker.answers.put(message)
            elif isinstance(message, events.Measured):
                merged = self._measured[1].followed_by(message) if self._measured else message
                self._measured = rank, merged
            else:
                if isinstance(message, events.Raised) and message.exit_code == BAD_INPUT:
                    self._router.note_refusal(rank)
                self._relay(rank, message)
        return not worker.channel.closed

    def _monitored(self, event: events.Weighed | events.Surveyed) -> None:
        """On the monitor's thread."""
        if isinstance(event, events.Weighed):
            self._weighed = event
        else:
            self._emit(event)

    def _relay(self, rank: int, message: RankMessage) -> None:
        self._emit(events.Relayed(self._node, self.attempt, rank, message))

    def _send_metrics(self) -> None:
        if self._measured:
            self._relay(*self._measured)
            self._measured = None

    def _live(self) -> dict[int, Worker]:
        return {rank: worker for rank, worker in self._workers.items() if worker.exit_code is None}

    def _stint(self) -> Stint | None:
        return self._workers[0].page.stint(self._started_ns) if 0 in self._workers else None
