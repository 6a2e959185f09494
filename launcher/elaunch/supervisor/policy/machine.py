"""The policy: events and the time in, commands and journal entries out.

The rules:

- There is at most one attempt. It starts when enough nodes are ready and any back-off is over.
- An event that names another attempt is ignored.
- An attempt is ended by killing it, whatever the reason, and is over only when each of its nodes
  has confirmed that or is lost. Only then is there a verdict, and only then a next attempt.
- To save or stop, the nodes agree on a step (`agreement`).
- An attempt that stands still is for `watch` to rule on; what follows a failure, for `recovery`.
- A stop saves if any rank is in its loop, and otherwise passes the signal on. It costs no restart.
- After `Ended` there is no more output.

State is updated in place, so that a report costs the same however many nodes there are.
"""

import signal
from dataclasses import dataclass, replace
from typing import TypeAlias

from elaunch import cadence, entries, events
from elaunch.entries import EndState, Entry
from elaunch.events import Action, AgentCommand, Event, Stage
from elaunch.plan import Checkpoints, Diagnosis, Restarts, Timeouts
from elaunch.processes import describe_exit
from elaunch.supervisor.policy import verdict
from elaunch.supervisor.policy.attempt import Attempt
from elaunch.supervisor.policy.incidents import incident_of
from elaunch.supervisor.policy.recovery import Recovery
from elaunch.supervisor.policy.vitals import Vitals
from elaunch.supervisor.policy.watch import Watch
from elaunch.text import count, format_duration

NODE_SILENCE, LOCAL_SILENCE = 30.0, 600.0
EXIT_GRACE = 5.0  # for a rank that has raised to run its exit handlers
MAX_UNREADY_LOSSES = 3
_PROGRESS_INTERVAL = 0.5
_UNHEARD = 1.0  # after this long, what a node last reported is no longer known to hold
_SLOW_DEATH = 10.0
_MOST_DIFFERENCES = 8
_NO_RANKS = "no ranks are running just now: the run is between two attempts"
_EXIT_CODES: dict[EndState, int] = {"finished": 0, "failed": 1, "preempted": 75, "interrupted": 130}


@dataclass(frozen=True)
class Rules:
    restarts: Restarts
    timeouts: Timeouts
    checkpoints: Checkpoints
    diagnosis: Diagnosis
    workers_per_node: int
    first_attempt: int = 0
    min_nodes: int = 1
    max_nodes: int = 1
    replay: int | None = None


@dataclass(frozen=True)
class Send:
    node: int
    command: AgentCommand


@dataclass(frozen=True)
class Replace:
    """Make sure that a lost node's agent is dead, and start another."""

    node: int


Output: TypeAlias = Send | Replace | events.Stacks | Entry


class Policy:
    _watch: Watch  # these two are the latest attempt's
    _vitals: Vitals

    def __init__(self, rules: Rules) -> None:
        self.ended = False
        self._rules = rules
        self._recovery = Recovery(rules.restarts, rules.diagnosis, rules.replay)
        self._ready: dict[int, events.NodeReady] = {}
        self._heard: dict[int, float] = {}
        self._lost: set[int] = set()
        self._unready_losses = 0
        self._attempt: Attempt | None = None
        self._attempts = 0
        self._first_started = 0.0
        self._ticked = 0.0
        self._stacks_wanted = False
        self._warned: set[str] = set()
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
            case events.StacksWanted():
                self._want_stacks(event.native)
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
        if now < self._recovery.not_before or len(self._ready) < rules.min_nodes:
            return
        nodes = [self._ready.pop(node) for node in sorted(self._ready)[: rules.max_nodes]]
        hosts = {ready.node: ready.host for ready in nodes}
        attempt = Attempt(
            rules.first_attempt + self._attempts, hosts, rules.workers_per_node, now, now, now
        )
        self._watch = Watch(attempt, rules.timeouts, rules.diagnosis.causes)
        self._vitals = Vitals(attempt)
        reason, focus = self._recovery.reason, self._recovery.focus()
        self._out.append(entries.AttemptStarted(attempt.number, attempt.world_size, reason))
        first, allowed = nodes[0], self._recovery.budget.allowed
        for rank, node in enumerate(hosts):
            start = events.Start(
                attempt.number,
                rank,
                len(nodes),
                first.address,
                first.ports,
                self._attempts,
                allowed,
                focus,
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
            case events.Held() if attempt.uncleared is None:
                self._send_to_all(attempt, attempt.agreement.hear(event))
            case events.Inspected():
                self._inspected(attempt, event, now)
            case events.Weighed():
                self._weighed(attempt, event, now)
            case events.Paced():
                self._warn(self._vitals.stragglers.hear(event))
            case events.Surveyed():
                attempt.surveys[event.node] = event
            case events.Exited():
                self._exited(attempt, event, now)
            case events.Cleared() if attempt.uncleared is not None:
                attempt.uncleared.discard(event.node)

    def _exited(self, attempt: Attempt, exited: events.Exited, now: float) -> None:
        attempt.exits.setdefault(exited.rank, exited)
        self._recovery.budget.resumes_itself |= exited.position.uses_api
        if verdict.crashed_after_success(exited):
            self._warn(f"rank {exited.rank} {describe_exit(exited.code)} after its script was done")
        if len(attempt.exits) == attempt.world_size:
            self._kill(attempt, now)
        # Ranks that were passed a signal may each take their time over it.
        elif verdict.left_early(exited) and not attempt.signalled:
            self._react(attempt, exited.rank, now, grace=0)

    def _observe(self, attempt: Attempt, report: events.Observed, now: float) -> None:
        before, clock = attempt.observed.get(report.node), attempt.clock(now)
        if before and (report.moves < before.moves or report.activity < before.activity):
            return
        attempt.observed[report.node] = report
        if not before or report.moves > before.moves:
            attempt.moved = attempt.active = clock
        elif report.activity > before.activity:
            attempt.active = clock
        if attempt.suspected_since is not None and attempt.active > attempt.suspected_since:
            self._out.append(entries.Moved(attempt.active - attempt.suspected_since))
            attempt.suspected_since = None
        for position, _ in report.groups:
            self._recovery.budget.resumes_itself |= position.uses_api
            if position.stage >= Stage.RENDEZVOUS and attempt.first_arrival is None:
                attempt.first_arrival = clock
            if position.stage is Stage.LOOP and attempt.stepping_since is None:
                attempt.stepping_since = now
                self._schedule_save(attempt, now)

    def _inspected(self, attempt: Attempt, inspected: events.Inspected, now: float) -> None:
        ruling = self._watch.hear(inspected, attempt.clock(now))
        if ruling.overview is not None:
            self._answer_stacks(ruling.overview)
        # A rank that has failed is a better explanation, and its own time is running.
        if attempt.uncleared is not None or attempt.signalled or verdict.has_failure(attempt):
            return
        if ruling.kill:
            attempt.stall = ruling.kill
            self._kill(attempt, now)
        elif ruling.warning:
            attempt.suspected_since = attempt.active
            incident = incident_of(attempt, ruling.warning, self._rules.diagnosis.causes)
            self._out += [
                events.Stacks(ruling.warning.stacks, attempt.number),
                entries.Suspected(incident),
            ]

    def _weighed(self, attempt: Attempt, weighed: events.Weighed, now: float) -> None:
        time_to_stop, planned = self._watch.usual_pause + self._save_cost, attempt.leak
        self._warn(self._vitals.weigh(weighed, attempt.clock(now), time_to_stop))
        if attempt.leak and not planned:
            self._ask(attempt, Action.PAUSE)

    def _relayed(
        self, attempt: Attempt, rank: int, message: events.RankMessage, now: float
    ) -> None:
        match message:
            case events.Measured():
                metrics = attempt.measured.metrics | message.metrics
                attempt.measured = events.Measured(message.step, message.total, metrics)
                if self._vitals.wants_check(message.metrics, now):
                    self._ask(attempt, Action.CHECK)
            case events.Said():
                self._out.append(entries.Notice(message.text, message.warning))
            case events.Restored():
                attempt.first_step = self._good_step = message.step
                self._recovery.repeats.skipped |= message.skipped
                setback = self._recovery.setback
                lost = max(0, setback[0] - message.step) if setback else None
                seconds = now - setback[1] if setback else None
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
            case events.Leaving():
                attempt.leaving.setdefault(rank, (message, now))
            case events.Poisoned():
                attempt.poisoned = message
                self._kill(attempt, now)
            case events.Arriving():
                attempt.addresses[rank] = message.address
            case events.Described():
                for line in attempt.differences.add(rank, message.facts)[:_MOST_DIFFERENCES]:
                    self._warn(line)
            case events.Drew():
                attempt.drew[rank, message.size] = message

    def _saved(self, attempt: Attempt, saved: events.Saved, now: float) -> None:
        if saved.size is not None:
            self._out.append(entries.Stored(attempt.number, saved.step, saved.seconds, saved.size))
            if saved.step > self._good_step:
                self._good_step = saved.step
                self._recovery.budget.reward(attempt, now)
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
            age, failures = now - self._first_started, self._recovery.budget.all_failures
            interval = settings.every_seconds or cadence.auto_interval(
                self._save_cost, age, failures
            )
            attempt.save_due = now + interval

    def _tick(self, now: float) -> None:
        # A lone node's agent shares this machine, so no network can have cut it off.
        limit = NODE_SILENCE if self._rules.max_nodes > 1 else LOCAL_SILENCE
        for node in [node for node, heard in self._heard.items() if now - heard > limit]:
            self._lose(node, f"its agent was silent for {format_duration(limit)}", now)
        elapsed, self._ticked, attempt = now - self._ticked, now, self._attempt
        if attempt is None:
            return
        if attempt.uncleared is not None:
            if now - elapsed - attempt.ending_since <= _SLOW_DEATH < now - attempt.ending_since:
                self._warn_of_survivors(attempt)
            return
        if any(now - self._heard.get(node, now) > _UNHEARD for node in attempt.hosts):
            attempt.blind += elapsed
        if self._progress is None or now - self._progress[1] >= _PROGRESS_INTERVAL:
            self._record_progress(attempt, now)
        self._limit_lingering(attempt, now)
        if attempt.kill_at is not None and now >= attempt.kill_at:
            attempt.overstayed = True
            self._kill(attempt, now)
            return
        self._send_to_all(attempt, self._watch.tick(attempt.clock(now)))
        if self._stop:
            self._pass_signal_on(attempt, now)
        elif attempt.save_due is not None and now >= attempt.save_due:
            attempt.save_due = None
            self._ask(attempt, Action.SAVE)

    def _limit_lingering(self, attempt: Attempt, now: float) -> None:
        if attempt.signalled:
            return
        for rank, (_, since) in attempt.leaving.items():
            if rank not in attempt.exits:
                self._kill_by(attempt, since + EXIT_GRACE)
        if attempt.leak and any(at.stage is Stage.PAUSED for at, _ in attempt.positions()):
            self._kill_by(attempt, now + self._rules.timeouts.shutdown)
        # Victims wait for a culprit to show itself, and one that has ended already will not.
        if attempt.kill_at is not None and verdict.only_victims(attempt) and attempt.quitters():
            self._kill_by(attempt, now)

    def _warn_of_survivors(self, attempt: Attempt) -> None:
        if ranks := list(attempt.live_by_rank()):
            self._warn(
                f"{attempt.who(ranks)} did not die of SIGKILL in {format_duration(_SLOW_DEATH)}: "
                "a disk or a driver holds it in the kernel, and the run waits for that"
            )

    def _record_progress(self, attempt: Attempt, now: float) -> None:
        measured = attempt.measured
        progress = entries.Progress(
            attempt.number, attempt.step(), measured.total, dict(measured.metrics), attempt.groups()
        )
        if self._progress is None or progress != self._progress[0]:
            self._progress = progress, now
            self._out.append(progress)

    def _ask(self, attempt: Attempt, action: Action, orders_read: int | None = None) -> None:
        if attempt.uncleared is None:
            self._send_to_all(attempt, attempt.agreement.ask(action, orders_read))

    def _want_stacks(self, native: bool) -> None:
        self._stacks_wanted = True
        if self._attempt and self._attempt.uncleared is None:
            self._watch.want_stacks(native)
        else:
            self._answer_stacks(_NO_RANKS)

    def _answer_stacks(self, text: str) -> None:
        if self._stacks_wanted:
            self._stacks_wanted = False
            self._out.append(events.Stacks(text, None))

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
        if attempt.signalled or attempt.agreement.holding or stages & {Stage.LOOP, Stage.LEFT_LOOP}:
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
            self._answer_stacks(_NO_RANKS)
            self._send_to_all(attempt, events.Kill(attempt.number))

    def _conclude(self, attempt: Attempt, now: float) -> None:
        self._attempt = None
        self._record_progress(attempt, now)
        causes = self._rules.diagnosis.causes
        found = None if attempt.signalled else verdict.judge(attempt, causes)
        paused = any(exited.position.stage is Stage.PAUSED for exited in attempt.exits.values())
        cut_short = attempt.signalled or paused or any(e.by_us for e in attempt.exits.values())
        if found and found.stacks:
            self._out.append(events.Stacks(found.stacks, attempt.number))
        if self._stop and (found or cut_short):
            self._record_stop(attempt, incident_of(attempt, found, causes) if found else None)
            self._end_stopped()
        elif case := found or (
            attempt.leak and paused and replace(attempt.leak, step=attempt.step())
        ):
            outcome = self._recovery.after(attempt, case, self._good_step, now)
            self._out += outcome
            self.ended = isinstance(outcome[-1], entries.Ended)
        else:
            counted = self._recovery.budget.resumes_itself
            self._end("finished", f"at step {attempt.step()}" if counted else "")

    def _record_stop(self, attempt: Attempt, found: entries.Incident | None) -> None:
        if self._stop == "preempted":
            # Ranks that the scheduler's signal reached before ours are not to blame.
            summary, step = "stopped by SIGTERM", attempt.step() or None
            evidence = found.evidence if found else ""
            found = entries.Incident(attempt.number, "preempted", [], step, summary, evidence)
        if found:
            self._out.append(found)

    def _end_stopped(self) -> None:
        assert self._stop
        reason = "run the same command to start it again"
        if self._good_step:
            reason = f"{count(self._good_step, 'step')} stored; run the same command to resume"
        self._end(self._stop, reason)

    def _end(self, state: EndState, reason: str) -> None:
        self._out.append(entries.Ended(state, _EXIT_CODES[state], reason))
        self.ended = True

    def _warn(self, text: str | None) -> None:
        if text and text not in self._warned:
            self._warned.add(text)
            self._out.append(entries.Notice(text, warning=True))

    def _send_to_all(self, attempt: Attempt, command: AgentCommand | None) -> None:
        if command:
            self._out += [Send(node, command) for node in attempt.hosts if node not in self._lost]
