"""The policy: events and the time in, commands and journal entries out.

The rules:

- There is at most one attempt. It starts when enough nodes are ready and any back-off is over.
- An event that names another attempt is ignored.
- An attempt is ended by killing it, whatever the reason, and is over only when each of its nodes
  has confirmed that or is lost. Only then is there a verdict, and only then a next attempt.
- To save or stop, the nodes are held, the highest step is read, and the next one is ordered.
- A stop saves if any rank is in its loop, and otherwise passes the signal on. It costs no restart.
- After `Ended` there is no more output.

State is updated in place, so that a report costs the same however many nodes there are.
"""

import signal
from dataclasses import dataclass
from typing import TypeAlias

from elaunch import cadence, entries, events
from elaunch.entries import EndState, Entry
from elaunch.events import Action, AgentCommand, Event, Stage
from elaunch.plan import Checkpoints, Restarts, Timeouts
from elaunch.processes import describe_exit
from elaunch.supervisor.policy import deadlines, verdict
from elaunch.supervisor.policy.attempt import Attempt, Holding
from elaunch.supervisor.policy.budget import Budget
from elaunch.text import count, format_duration

NODE_SILENCE = 30.0
EXIT_GRACE = 5.0  # for a rank that has raised to run its exit handlers
MAX_UNREADY_LOSSES = 3
_PROGRESS_INTERVAL = 0.5
_EXIT_CODES: dict[EndState, int] = {"finished": 0, "failed": 1, "preempted": 75, "interrupted": 130}


@dataclass(frozen=True)
class Rules:
    restarts: Restarts
    timeouts: Timeouts
    checkpoints: Checkpoints
    workers_per_node: int
    first_attempt: int = 0
    min_nodes: int = 1
    max_nodes: int = 1


@dataclass(frozen=True)
class Send:
    node: int
    command: AgentCommand


@dataclass(frozen=True)
class Replace:
    """Make sure that a lost node's agent is dead, and start another."""

    node: int


Output: TypeAlias = Send | Replace | Entry


class Policy:
    def __init__(self, rules: Rules) -> None:
        self.ended = False
        self._rules = rules
        self._budget = Budget(rules.restarts)
        self._ready: dict[int, events.NodeReady] = {}
        self._heard: dict[int, float] = {}
        self._lost: set[int] = set()
        self._unready_losses = 0
        self._attempt: Attempt | None = None
        self._attempts = 0
        self._first_started = 0.0
        self._not_before = 0.0
        self._reason = "the launch"
        self._setback: tuple[int, float] | None = None  # the step and time of the last failure
        self._stop: EndState | None = None
        self._good_step = 0
        self._save_cost = 0.0
        self._progress: tuple[entries.Progress, float] | None = None
        self._out: list[Output] = []

    def handle(self, event: Event, now: float) -> list[Output]:
        if self.ended:
            return []
        match event:
            case events.Tick():
                self._tick(now)
            case events.Signalled():
                self._request_stop("interrupted" if event.interrupt else "preempted", now)
            case events.NodeLost():
                self._lose(event.node, event.reason, now)
            case _ if event.node not in self._lost:
                self._hear(event, now)
        if self._attempt and self._attempt.uncleared == set():
            self._conclude(self._attempt, now)
        if self._attempt is None and not self.ended:
            self._start_if_possible(now)
        out, self._out = self._out, []
        return out

    # Nodes

    def _hear(self, event: events.AgentEvent, now: float) -> None:
        self._heard[event.node] = now
        attempt = self._attempt
        if isinstance(event, events.NodeReady):
            self._ready[event.node] = event
            self._unready_losses = 0
        elif attempt and event.attempt == attempt.number and event.node in attempt.hosts:
            self._update(attempt, event, now)

    def _lose(self, node: int, reason: str, now: float) -> None:
        if node in self._lost:
            return
        self._lost.add(node)
        self._ready.pop(node, None)
        if self._heard.pop(node, None) is None:
            self._unready_losses += 1
        attempt = self._attempt
        if attempt is None and self._unready_losses >= MAX_UNREADY_LOSSES:
            self._end("failed", f"the agent cannot start: {reason}")
            return
        self._out.append(Replace(node))
        if attempt and node in attempt.hosts:
            if attempt.uncleared is None or node in attempt.uncleared:
                attempt.lost[node] = reason
            self._kill(attempt, now)
            assert attempt.uncleared is not None
            attempt.uncleared.discard(node)

    # Starting

    def _start_if_possible(self, now: float) -> None:
        rules = self._rules
        if now < self._not_before or len(self._ready) < rules.min_nodes:
            return
        nodes = [self._ready.pop(node) for node in sorted(self._ready)[: rules.max_nodes]]
        hosts = {ready.node: ready.host for ready in nodes}
        attempt = Attempt(
            rules.first_attempt + self._attempts, hosts, rules.workers_per_node, now, now
        )
        self._out.append(entries.AttemptStarted(attempt.number, attempt.world_size, self._reason))
        first, allowed = nodes[0], self._budget.allowed
        for rank, node in enumerate(hosts):
            start = events.Start(
                attempt.number,
                rank,
                len(nodes),
                first.address,
                first.ports,
                self._attempts,
                allowed,
            )
            self._out.append(Send(node, start))
        if not self._attempts:
            self._first_started = now
        self._attempt, self._attempts = attempt, self._attempts + 1

    # Running

    def _update(self, attempt: Attempt, event: events.AgentEvent, now: float) -> None:
        match event:
            case events.Started():
                host = attempt.hosts[event.node]
                self._out.append(entries.RanksStarted(attempt.number, host, event.pids))
            case events.Observed():
                self._observe(attempt, event, now)
            case events.Relayed():
                self._relayed(attempt, event.rank, event.message, now)
            case events.Held():
                self._held(attempt, event)
            case events.Exited():
                attempt.exits.setdefault(event.rank, event)
                self._budget.resumes_itself |= event.position.uses_api
                if verdict.crashed_after_success(event):
                    text = (
                        f"rank {event.rank} {describe_exit(event.code)} after its script was done"
                    )
                    self._out.append(entries.Notice(text, warning=True))
                # Ranks that were passed a signal may each take their time over it.
                failed = verdict.left_early(event) and not attempt.signalled
                if len(attempt.exits) == attempt.world_size:
                    self._kill(attempt, now)
                elif failed:
                    self._react(attempt, event.rank, now, grace=0)
            case events.Cleared() if attempt.uncleared is not None:
                attempt.uncleared.discard(event.node)

    def _observe(self, attempt: Attempt, report: events.Observed, now: float) -> None:
        before = attempt.observed.get(report.node)
        if before and report.moves <= before.moves:
            return
        attempt.observed[report.node], attempt.moved = report, now
        for position, _ in report.groups:
            self._budget.resumes_itself |= position.uses_api
            if position.stage >= Stage.RENDEZVOUS and attempt.first_arrival is None:
                attempt.first_arrival = now
            if position.stage is Stage.LOOP and attempt.stepping_since is None:
                attempt.stepping_since = now
                self._schedule_save(attempt, now)

    def _relayed(
        self, attempt: Attempt, rank: int, message: events.RankMessage, now: float
    ) -> None:
        match message:
            case events.Measured():
                metrics = attempt.measured.metrics | message.metrics
                attempt.measured = events.Measured(message.step, message.total, metrics)
            case events.Said():
                self._out.append(entries.Notice(message.text, message.warning))
            case events.Restored():
                attempt.first_step = self._good_step = message.step
                lost = max(0, self._setback[0] - message.step) if self._setback else None
                seconds = now - self._setback[1] if self._setback else None
                resumed = entries.Resumed(
                    attempt.number, message.step, message.source, lost, seconds
                )
                self._out.append(resumed)
            case events.Saved():
                self._saved(attempt, message, now)
            case events.Asked(action=Action.PAUSE):
                self._request_stop("preempted", now)
                self._ask(attempt, message.action, message.orders_read)
            case events.Asked():
                self._ask(attempt, message.action, message.orders_read)
            case events.Raised():
                attempt.raised.setdefault(rank, message)
                self._react(attempt, rank, now, EXIT_GRACE)

    def _saved(self, attempt: Attempt, saved: events.Saved, now: float) -> None:
        if saved.size is not None:
            self._out.append(entries.Stored(attempt.number, saved.step, saved.seconds, saved.size))
            if saved.step > self._good_step:
                self._good_step = saved.step
                self._budget.reward(attempt, now)
            if saved.seconds > self._rules.timeouts.shutdown >= self._save_cost:
                text = (
                    f"a save took {format_duration(saved.seconds)}, longer than timeouts.shutdown: "
                    "a preemption would cut it short"
                )
                self._out.append(entries.Notice(text, warning=True))
            self._save_cost = saved.seconds
        self._schedule_save(attempt, now)

    def _schedule_save(self, attempt: Attempt, now: float) -> None:
        settings = self._rules.checkpoints
        if settings.every_steps is None:  # otherwise the ranks count for themselves
            age, failures = now - self._first_started, self._budget.all_failures
            interval = settings.every_seconds or cadence.auto_interval(
                self._save_cost, age, failures
            )
            attempt.save_due = now + interval

    def _tick(self, now: float) -> None:
        for node in [node for node, heard in self._heard.items() if now - heard > NODE_SILENCE]:
            self._lose(node, f"its agent was silent for {format_duration(NODE_SILENCE)}", now)
        attempt = self._attempt
        if attempt is None or attempt.uncleared is not None:
            return
        if self._progress is None or now - self._progress[1] >= _PROGRESS_INTERVAL:
            self._record_progress(attempt, now)
        if attempt.kill_at is not None and now >= attempt.kill_at:
            self._kill(attempt, now)
        elif overrun := deadlines.overrun(attempt, self._rules.timeouts, now):
            attempt.overrun = None if attempt.raised else overrun
            self._kill(attempt, now)
        elif self._stop:
            self._pass_signal_on(attempt, now)
        elif attempt.save_due is not None and now >= attempt.save_due:
            attempt.save_due = None
            self._ask(attempt, Action.SAVE, len(attempt.orders))

    def _record_progress(self, attempt: Attempt, now: float) -> None:
        measured = attempt.measured
        progress = entries.Progress(
            attempt.number, attempt.step(), measured.total, dict(measured.metrics), attempt.groups()
        )
        if self._progress is None or progress != self._progress[0]:
            self._progress = progress, now
            self._out.append(progress)

    # Agreeing on a step

    def _ask(self, attempt: Attempt, action: Action, orders_read: int) -> None:
        on_its_way = any(events.covers(order, action) for order in attempt.orders[orders_read:])
        if on_its_way or attempt.uncleared is not None:
            return
        if attempt.holding is None:
            attempt.holding = Holding(set(), set(attempt.hosts))
            self._send_to_all(attempt, events.Hold(attempt.number, len(attempt.orders)))
        attempt.holding.actions.add(action)

    def _held(self, attempt: Attempt, held: events.Held) -> None:
        holding = attempt.holding
        if holding is None or held.round != len(attempt.orders):
            return
        holding.waiting.discard(held.node)
        holding.step = max(holding.step, held.step)
        if not holding.waiting:
            actions, attempt.holding = frozenset(holding.actions), None
            attempt.orders.append(actions)
            self._send_to_all(attempt, events.Order(attempt.number, holding.step + 1, actions))

    # Stopping

    def _request_stop(self, state: EndState, now: float) -> None:
        if self._stop:
            return
        self._stop, attempt = state, self._attempt
        if attempt is None:
            self._end_stopped()
            return
        self._ask(attempt, Action.PAUSE, 0)
        # After Ctrl-C there is a person to decide how long a save may take.
        if state == "preempted":
            self._kill_by(attempt, now + self._rules.timeouts.shutdown)

    def _pass_signal_on(self, attempt: Attempt, now: float) -> None:
        """With no rank in its loop there is no step to wait for."""
        stages = {position.stage for position, _ in attempt.live()}
        # A hold is answered with fresh positions, so they can be trusted once it is over.
        if attempt.signalled or attempt.holding or stages & {Stage.LOOP, Stage.LEFT_LOOP}:
            return
        self._kill_by(attempt, now + self._rules.timeouts.shutdown)
        if not any(position.stage is Stage.PAUSED for position, _ in attempt.positions()):
            attempt.signalled = True
            number = signal.SIGINT if self._stop == "interrupted" else signal.SIGTERM
            self._send_to_all(attempt, events.Forward(attempt.number, int(number)))

    # Ending

    def _react(self, attempt: Attempt, failed_rank: int, now: float, grace: float) -> None:
        # A victim's culprit may still be in a `finally`, and killing it would lose its error.
        if verdict.is_victim(attempt, failed_rank):
            grace = self._rules.timeouts.shutdown
        if grace:
            self._kill_by(attempt, now + grace)
        else:
            self._kill(attempt, now)

    def _kill_by(self, attempt: Attempt, deadline: float) -> None:
        attempt.kill_at = deadline if attempt.kill_at is None else min(attempt.kill_at, deadline)

    def _kill(self, attempt: Attempt, now: float) -> None:
        if attempt.uncleared is None:
            attempt.uncleared, attempt.ending_since = attempt.hosts.keys() - self._lost, now
            attempt.holding = None
            self._send_to_all(attempt, events.Kill(attempt.number))

    def _conclude(self, attempt: Attempt, now: float) -> None:
        self._attempt = None
        self._record_progress(attempt, now)
        found = None if attempt.signalled else verdict.judge(attempt)
        cut_short = attempt.signalled or any(
            exited.by_us or exited.position.stage is Stage.PAUSED
            for exited in attempt.exits.values()
        )
        if self._stop == "preempted" and (found or cut_short):
            # Ranks that the scheduler's signal reached before ours are not to blame.
            evidence = found.incident.evidence if found else ""
            summary, step = "stopped by SIGTERM", attempt.step() or None
            self._out.append(
                entries.Incident(attempt.number, "preempted", [], step, summary, evidence)
            )
        elif found:
            self._out.append(found.incident)
        if self._stop and (found or cut_short):
            self._end_stopped()
        elif found:
            self._restart_or_give_up(attempt, found, now)
        else:
            self._end(
                "finished", f"at step {attempt.step()}" if self._budget.resumes_itself else ""
            )

    def _restart_or_give_up(self, attempt: Attempt, found: verdict.Verdict, now: float) -> None:
        if found.exit_code is not None:
            self._out.append(entries.Ended("failed", found.exit_code, "a restart would not help"))
            self.ended = True
        elif (delay := self._budget.spend(attempt, now)) is None:
            self._end("failed", self._budget.refusal())
        else:
            self._not_before, self._reason = now + delay, found.incident.summary
            self._setback = attempt.step(), attempt.ending_since
            self._out.append(entries.Restarting(self._budget.failures, self._budget.allowed, delay))

    def _end_stopped(self) -> None:
        assert self._stop
        reason = "run the same command to start it again"
        if self._good_step:
            reason = f"{count(self._good_step, 'step')} stored; run the same command to resume"
        self._end(self._stop, reason)

    def _end(self, state: EndState, reason: str) -> None:
        self._out.append(entries.Ended(state, _EXIT_CODES[state], reason))
        self.ended = True

    def _send_to_all(self, attempt: Attempt, command: AgentCommand) -> None:
        self._out += [Send(node, command) for node in attempt.hosts if node not in self._lost]
