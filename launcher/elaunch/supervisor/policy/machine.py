"""The policy: events and the time in, commands and journal entries out.

The rules:

- There is at most one attempt. It starts when enough nodes are ready and any back-off is over, from
  the newest good step (`tiers`). What happens within it is for `conduct`.
- An event that names another attempt is ignored.
- An attempt is ended by killing it, whatever the reason, and is over only when each of its nodes
  has confirmed that or is lost. Only then is there a verdict, and only then a next attempt.
- To save or stop, the nodes agree on a step (`agreement`).
- An attempt that stands still is for `watch` to rule on; what follows a failure, for `recovery`.
- A stop saves if any rank is in its loop, and otherwise passes the signal on. It costs no restart.
- However the run ends, a snapshot that is newer than its last checkpoint is stored first.
- After `Ended` there is no more output.

State is updated in place, so that a report costs the same however many nodes there are.
"""

import signal
from dataclasses import dataclass, replace

from elaunch import entries, events
from elaunch.entries import EndState
from elaunch.events import Action, Event
from elaunch.supervisor.policy import verdict
from elaunch.supervisor.policy.attempt import Attempt
from elaunch.supervisor.policy.conduct import NO_RANKS, Conduct
from elaunch.supervisor.policy.incidents import incident_of
from elaunch.supervisor.policy.outbox import Outbox, Output, Replace, Send
from elaunch.supervisor.policy.recovery import Recovery
from elaunch.supervisor.policy.rules import Rules
from elaunch.supervisor.policy.tiers import Tiers
from elaunch.text import count, format_duration

NODE_SILENCE, LOCAL_SILENCE = 30.0, 600.0
MAX_UNREADY_LOSSES = 3
_UNHEARD = 1.0  # after this long, what a node last reported is no longer known to hold
_LAST_CHANCE = 3.0  # to store a snapshot, when the ranks have used up a preemption's grace
_START_AGAIN = "run the same command to start it again"
_EXIT_CODES: dict[EndState, int] = {"finished": 0, "failed": 1, "preempted": 75, "interrupted": 130}


@dataclass
class _Closing:
    """The run is over, but for a snapshot that is being stored."""

    ended: entries.Ended
    step: int
    waiting: set[int]  # nodes
    deadline: float


class Policy:
    def __init__(self, rules: Rules) -> None:
        self.ended = False
        self._rules, self._out = rules, Outbox()
        self._recovery = Recovery(rules.restarts, rules.diagnosis, rules.replay)
        self._tiers = Tiers(rules, self._out)
        self._ready: dict[int, events.NodeReady] = {}
        self._heard: dict[int, float] = {}
        self._unready_losses = 0
        self._conduct: Conduct | None = None  # of the attempt that is not over
        self._latest: Attempt | None = None
        self._attempts = 0
        self._ticked = 0.0
        self._stop: EndState | None = None
        self._signal: signal.Signals | None = None  # that asked for it
        self._grace_ends = float("inf")
        self._closing: _Closing | None = None

    def handle(self, event: Event, now: float) -> list[Output]:
        if self.ended:
            return []
        match event:
            case events.Tick():
                self._tick(now)
            case events.Signalled():
                self._request_stop(signal.SIGINT if event.interrupt else event.number, now)
            case events.StacksWanted() if self._conduct:
                self._conduct.want_stacks(event.native)
            case events.StacksWanted():
                self._out.add(events.Stacks(NO_RANKS, None))
            case events.NodeLost():
                self._lose(event.node, event.reason, now)
            case _ if event.node not in self._out.lost:
                self._hear(event, now)
        if self._conduct and self._conduct.attempt.uncleared == set():
            self._conclude(self._conduct, now)
        if self._closing:
            self._close_if_possible(self._closing, now)
        elif self._conduct is None and not self.ended:
            self._start_if_possible(now)
        return self._out.take()

    # Nodes

    def _hear(self, event: events.AgentEvent, now: float) -> None:
        self._heard[event.node], conduct = now, self._conduct
        if isinstance(event, events.NodeReady):
            self._ready[event.node] = event
            self._unready_losses = 0
        elif isinstance(event, events.SnapshotEvent):
            if self._latest and event.node in self._latest.hosts:
                self._hear_of_snapshot(event, self._latest, now)
        elif (
            conduct
            and event.attempt == conduct.attempt.number
            and event.node in conduct.attempt.hosts
        ):
            match event:
                case events.Relayed(message=events.Asked(action=Action.PAUSE)):
                    self._request_stop(signal.SIGTERM, now)
            conduct.hear(event, now)

    def _hear_of_snapshot(self, event: events.SnapshotEvent, latest: Attempt, now: float) -> None:
        if isinstance(event, events.Written | events.Spoilt) and event.warning:
            self._out.add(entries.Notice(event.warning, warning=True))
        match event:
            case events.Budgeted():
                self._tiers.budgeted(event, latest, now)
            case events.Shelved():
                self._tiers.shelved(event, latest, now)
            case events.Spoilt(needs=Action.SAVE):
                self._tiers.save_due = now
                if self._conduct:
                    self._conduct.save_if_due(now)
            case events.Spoilt() if self._conduct and event.attempt == latest.number:
                self._conduct.ask(event.needs)
            case events.Written():
                stored = entries.Stored(
                    event.attempt, event.step, event.seconds, event.size, event.stall
                )
                if self._conduct:
                    self._conduct.stored(stored, now)
                else:
                    self._tiers.stored(stored, now)
            case events.Flushed() if self._closing and event.step == self._closing.step:
                self._closing.waiting.discard(event.node)

    def _lose(self, node: int, reason: str, now: float) -> None:
        if node in self._out.lost:
            return
        self._out.lost.add(node)
        self._ready.pop(node, None)
        self._tiers.forget(node)
        if self._closing:
            self._closing.waiting.discard(node)
            return
        if self._heard.pop(node, None) is None:
            self._unready_losses += 1
        conduct = self._conduct
        if conduct is None and self._unready_losses >= MAX_UNREADY_LOSSES:
            self._end(_ending("failed", f"the agent cannot start: {reason}"), now)
            return
        self._out.add(Replace(node))
        if conduct and node in (attempt := conduct.attempt).hosts:
            if attempt.uncleared is None or node in attempt.uncleared:
                attempt.lost[node] = reason
            conduct.kill(now)
            assert attempt.uncleared is not None
            attempt.uncleared.discard(node)

    def _tick(self, now: float) -> None:
        # A lone node's agent shares this machine, so no network can have cut it off.
        limit = NODE_SILENCE if self._rules.max_nodes > 1 else LOCAL_SILENCE
        for node in [node for node, heard in self._heard.items() if now - heard > limit]:
            self._lose(node, f"its agent was silent for {format_duration(limit)}", now)
        elapsed, self._ticked = now - self._ticked, now
        if conduct := self._conduct:
            if any(now - self._heard.get(node, now) > _UNHEARD for node in conduct.attempt.hosts):
                conduct.attempt.blind += elapsed
            conduct.tick(now, elapsed, self._signal)

    # Starting

    def _start_if_possible(self, now: float) -> None:
        rules, recovery = self._rules, self._recovery
        if now < recovery.not_before or len(self._ready) < rules.min_nodes:
            return
        nodes = [self._ready.pop(node) for node in sorted(self._ready)[: rules.max_nodes]]
        hosts = {ready.node: ready.host for ready in nodes}
        attempt = Attempt(
            rules.first_attempt + self._attempts, hosts, rules.workers_per_node, now, now, now
        )
        attempt.is_first = not self._attempts
        focus, snapshot = recovery.focus(), self._tiers.begin(attempt, now)
        self._out.add(entries.AttemptStarted(attempt.number, attempt.world_size, recovery.reason))
        for rank, node in enumerate(hosts):
            start = events.Start(
                attempt.number,
                rank,
                len(nodes),
                nodes[0].address,
                nodes[0].ports,
                self._attempts,
                recovery.budget.allowed,
                focus,
                snapshot,
                self._tiers.period,
                recovery.after_oom,
            )
            self._out.add(Send(node, start))
        if focus.save_first and snapshot is not None and snapshot == focus.step:
            self._out.send_to_all(attempt, events.Flush(snapshot))
        self._conduct = Conduct(attempt, rules, recovery, self._tiers, self._out)
        self._latest, self._attempts = attempt, self._attempts + 1

    # Ending

    def _request_stop(self, number: int, now: float) -> None:
        if self._stop:
            return
        state: EndState = "interrupted" if number == signal.SIGINT else "preempted"
        self._stop, self._signal = state, signal.Signals(number)
        # After Ctrl-C there is a person to decide how long a save may take.
        if state == "preempted":
            self._grace_ends = now + self._rules.timeouts.shutdown
        if self._closing:
            self._closing.deadline = min(self._closing.deadline, self._grace_ends)
        elif self._conduct:
            self._conduct.ask(Action.PAUSE, 0)
            if state == "preempted":
                self._conduct.kill_by(self._grace_ends)
        else:
            self._end(_ending(state), now)

    def _conclude(self, conduct: Conduct, now: float) -> None:
        self._conduct, attempt, causes = None, conduct.attempt, self._rules.diagnosis.causes
        conduct.record_progress(now)
        if attempt.stint:
            lasted = round(attempt.ending_since - attempt.started, 4)
            self._out.add(entries.Worked(attempt.number, attempt.stint, lasted))
        found = None if attempt.signalled else verdict.judge(attempt, causes)
        paused = bool(attempt.paused())
        cut_short = attempt.signalled or paused or any(e.by_us for e in attempt.exits.values())
        if found and found.stacks:
            self._out.add(events.Stacks(found.stacks, attempt.number))
        if self._stop and (found or cut_short):
            self._record_stop(attempt, incident_of(attempt, found, causes) if found else None)
            self._end(_ending(self._stop), now)
        elif case := found or (
            attempt.leak and paused and replace(attempt.leak, step=attempt.step())
        ):
            for entry in self._recovery.after(attempt, case, self._tiers.good_step(attempt), now):
                if isinstance(entry, entries.Ended):
                    self._end(entry, now)
                else:
                    self._out.add(entry)
        else:
            counted = self._recovery.budget.resumes_itself
            self._end(_ending("finished", f"at step {attempt.step()}" if counted else ""), now)

    def _record_stop(self, attempt: Attempt, found: entries.Incident | None) -> None:
        if self._stop == "preempted" and self._signal:
            # Ranks that the scheduler's signal reached before ours are not to blame.
            summary, step = f"stopped by {self._signal.name}", attempt.step() or None
            evidence = found.evidence if found else ""
            found = entries.Incident(attempt.number, "preempted", [], step, summary, evidence)
        if found:
            self._out.add(found)

    def _end(self, ended: entries.Ended, now: float) -> None:
        self._closing, latest = _Closing(ended, 0, set(), now), self._latest
        if latest and (step := self._tiers.good_step(latest)) > self._tiers.stored_step:
            deadline = min(
                now + self._rules.timeouts.checkpoint, max(self._grace_ends, now + _LAST_CHANCE)
            )
            self._closing = _Closing(ended, step, set(latest.hosts), deadline)
            self._out.add(entries.Notice(f"storing step {step} from memory"))
            self._out.send_to_all(latest, events.Flush(step))

    def _close_if_possible(self, closing: _Closing, now: float) -> None:
        if closing.waiting and now < closing.deadline:
            return
        ended, stored = closing.ended, self._tiers.stored_step
        if closing.waiting:
            self._out.warn_once(f"step {closing.step} was not stored in time")
        if ended.state in ("preempted", "interrupted"):
            reason = f"{count(stored, 'step')} stored; run the same command to resume"
            ended = _ending(ended.state, reason if stored else _START_AGAIN)
        self._out.add(ended)
        self.ended = True


def _ending(state: EndState, reason: str = "") -> entries.Ended:
    return entries.Ended(state, _EXIT_CODES[state], reason)
