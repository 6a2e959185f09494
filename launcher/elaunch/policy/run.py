"""The policy: events and the time in, commands and journal entries out.

The rules:

- There is at most one attempt. It starts when any back-off is over, on the nodes that the `roster`
  picks, from the newest good step (`tiers`). What happens within it is for `conduct`.
- An event that names another attempt is ignored.
- An attempt is ended by killing it, whatever the reason, and is over only when each of its nodes
  has confirmed that or is lost. Only then is there a verdict, and only then a next attempt.
- A silent node is lost only after its agent's lease has run out, so its ranks are dead by then.
  Once a preemption's grace is over no attempt can follow, and a short silence is enough.
- To save or stop, the nodes agree on a step (`agreement`).
- An attempt that stands still is for `watch` to rule on; what follows a failure, for `recovery`.
- A stop saves if any rank is in its loop, and otherwise passes the signal on. It costs no restart,
  and neither does one for a node that is going, or for more nodes.
- Without one of Ray's servers no agent could be replaced, so the run stops as if preempted.
- A snapshot that is newer than the last checkpoint is stored before the run ends, before a node
  goes, and while the run waits for nodes.
- After `Ended` there is no more output.

State is updated in place, so that a report costs the same however many nodes there are.
"""

import math
import signal
from dataclasses import replace

from elaunch.policy import endings
from elaunch.policy.attempt import Attempt
from elaunch.policy.attempt_controller import NO_RANKS, AttemptController, start_attempt
from elaunch.policy.devices import DeviceUse
from elaunch.policy.diagnosis import exit_blame
from elaunch.policy.diagnosis.diagnosis import Diagnosis
from elaunch.policy.diagnosis.incidents import incident_of
from elaunch.policy.endings import Closing
from elaunch.policy.node_pool import NodePool
from elaunch.policy.outbox import Decision, Dismiss, Outbox, Replace
from elaunch.policy.restarts import RestartPolicy
from elaunch.policy.saving import upload_coordinator
from elaunch.policy.saving.scheduler import SaveScheduler
from elaunch.policy.settings import PolicySettings
from elaunch.protocol import entries, events
from elaunch.protocol.entries import EndState
from elaunch.protocol.events import Action, Event
from elaunch.protocol.exit_codes import BAD_INPUT, ending, stopped_by
from elaunch.protocol.text import format_duration

MAX_UNREADY_LOSSES = 3
_WORTH_TELLING = 2.0  # a wait for nodes
_LAST_SILENCE = 8.0
_UNHEARD = 4  # after this many missed reports, the last one is no longer known to hold


class Policy:
    def __init__(self, rules: PolicySettings) -> None:
        self.ended = False
        self._rules, self._out = rules, Outbox()
        self._devices = devices = DeviceUse(rules.workers.per_node)
        self._recovery = RestartPolicy(
            rules.restart, rules.logs, rules.command, rules.replay, devices
        )
        self._save_scheduler, self._node_pool = (
            SaveScheduler(rules, self._out),
            NodePool(rules, self._out, devices),
        )
        self._heard: dict[int, float] = {}
        self._unready_losses = 0
        self._controller: AttemptController | None = None  # of the attempt that is not over
        self._latest: Attempt | None = None
        self._attempts = 0
        self._ticked = 0.0
        self._may_start = False  # worth a look at all nodes, without waiting for the next tick
        self._enough_since: float | None = None
        self._too_few_since: float | None = None
        self._going: set[int] = set()
        self._signal: signal.Signals | None = None  # that asked for the attempt's end
        self._stop: EndState | None = None
        self._without_ray: entries.Ended | None = None  # if that is the reason for the stop
        self._grace_ends = math.inf
        self._closing: Closing | None = None

    def handle(self, event: Event, now: float) -> list[Decision]:
        if self.ended:
            return []
        match event:
            case events.Tick():
                self._tick(now)
            case events.Signalled():
                self._request_stop(event.number, now)
            case events.RayDied():
                self._stop_without_ray(event.server, now)
            case events.StacksRequested() if self._controller:
                self._controller.want_stacks(event.native)
            case events.StacksRequested():
                self._out.add(events.Stacks(NO_RANKS, None))
            case events.NodeLost():
                self._lose(event.node, event.reason, now)
            case _ if event.node not in self._out.lost:
                self._hear(event, now)
        if self._controller and self._controller.attempt.is_over:
            self._conclude(self._controller, now)
        if self._may_start and not (self._controller or self._closing or self._node_pool.busy):
            self._may_start = False
            self._start_if_possible(now)
        if self._closing and (ended := self._closing.end_if_possible(now)):
            self._out.add(ended)
            self.ended = True
        return self._out.take()

    def _tick(self, now: float) -> None:
        nodes = self._rules.nodes
        silence = nodes.silence if now < self._grace_ends else min(nodes.silence, _LAST_SILENCE)
        for node in [node for node, heard in self._heard.items() if now - heard > silence]:
            self._lose(node, f"its agent was silent for {format_duration(silence)}", now)
        elapsed, self._ticked, self._may_start = now - self._ticked, now, True
        self._node_pool.tick(now)
        self._replace_unfit(now)
        self._save_scheduler.uploads.begin_next(now)
        if controller := self._controller:
            attempt, since = controller.attempt, now - _UNHEARD * nodes.report_interval
            if any(self._heard.get(node, now) < since for node in attempt.hosts):
                attempt.blind += elapsed
            controller.tick(now, elapsed, self._signal)
            if self._rules.clustered and not attempt.is_ending and not self._signal:
                self._grow_if_possible(controller, now)

    # Nodes

    def _hear(self, event: events.AgentEvent, now: float) -> None:
        controller, node_pool = self._controller, self._node_pool
        if isinstance(
            event, events.NodeDraining
        ):  # it may be Ray's word, and so is no sign of life
            self._let_go(event, now)
            return
        self._heard[event.node] = now
        if isinstance(event, events.NodeReady):
            self._unready_losses = 0
            self._may_start |= event.node in node_pool.busy or not self._rules.clustered
            self._devices.hear_ready(event)
            node_pool.hear_ready(event, now)
            self._refuse_if_unshared(event.node, now)
        elif isinstance(event, events.HealthReport):
            self._may_start |= event.node in node_pool.awaited
            node_pool.hear_checked(event, now)
            self._may_start |= node_pool.fit == self._rules.nodes.allowed[-1]
        elif isinstance(event, events.SnapshotEvent):
            self._hear_of_snapshot(event, now)
        elif (
            controller
            and event.attempt == controller.attempt.number
            and event.node in controller.attempt.hosts
        ):
            match event:
                case events.RankReport(message=events.ActionRequest(action=Action.PAUSE)):
                    self._let_go(events.NodeDraining(event.node), now)
                case events.RankReport(message=events.WorldSizeBounds() as bounded):
                    self._out.warn_once(node_pool.bound(bounded, self._rules.workers.per_node))
                case events.RankReport(message=events.AcceleratorStarted(framework=framework)):
                    self._devices.hear_accelerated(controller.attempt, event.rank, framework)
            controller.hear(event, now)

    def _hear_of_snapshot(self, event: events.SnapshotEvent, now: float) -> None:
        save_scheduler, controller, latest = self._save_scheduler, self._controller, self._latest
        if isinstance(event, events.UploadEvent):
            if outcome := save_scheduler.uploads.on_event(event, now):
                self._write_ended(outcome, now)
        elif latest is None or event.node not in latest.hosts:
            return
        elif isinstance(event, events.SnapshotBudget):
            save_scheduler.on_snapshot_budget(event, latest, now)
        elif isinstance(event, events.SnapshotFailed) and event.needs is Action.SAVE:
            save_scheduler.save_due = now
        elif event.attempt != latest.number:
            return
        elif isinstance(event, events.SnapshotsHeld):
            save_scheduler.on_snapshots_held(event, latest, now)
        elif controller:
            controller.ask(event.needs)
        if controller and save_scheduler.save_due == now:
            controller.save_if_due(now)

    def _write_ended(self, outcome: upload_coordinator.Outcome, now: float) -> None:
        self._may_start = True
        if isinstance(outcome, upload_coordinator.FailedUpload):
            self._save_scheduler.save_due = now
        elif self._controller:
            self._controller.stored(outcome, now)
        else:
            self._save_scheduler.on_checkpoint_stored(outcome, now)

    def _lose(self, node: int, reason: str, now: float) -> None:
        if node in self._out.lost:
            return
        was_heard = node in self._heard
        self._remove(node, now)
        if self._closing:
            return
        if not was_heard:
            self._unready_losses += 1
            # Once a job has run on several nodes, a newcomer's trouble must not end it.
            spared = self._controller or (self._rules.clustered and self._heard)
            if self._unready_losses >= MAX_UNREADY_LOSSES and not spared:
                self._end(ending("failed", f"the agent cannot start: {reason}"), now)
                return
            if self._rules.clustered:
                self._out.warn_once(f"a node was lost as it joined: {reason}")
        self._out.add(Replace(node))
        if self._controller and node in self._controller.attempt.hosts:
            self._controller.lose(node, reason, now)

    def _remove(self, node: int, now: float) -> None:
        self._out.lost.add(node)
        self._heard.pop(node, None)
        self._going.discard(node)
        self._node_pool.remove(node, now)
        self._save_scheduler.remove_node(node)

    def _dismiss(self, node: int, ended: entries.Ended, now: float) -> None:
        self._remove(node, now)
        self._out.add(Dismiss(node, ended))

    def _replace_unfit(self, now: float) -> None:
        """Exit 75 asks a scheduler for another node. The head's takes the whole job along."""
        for node in () if self._closing else self._node_pool.given_up(now):
            if not node.ready.member.is_head:
                if (
                    not self._save_scheduler.uploads.pending
                ):  # it may hold a part of what is being stored
                    self._dismiss(node.ready.node, endings.unfit(node, has_run=True), now)
            elif not self._controller and self._node_pool.choose(self._latest, now) is None:
                has_run = bool(self._devices.frameworks or self._save_scheduler.good_step())
                self._end(endings.unfit(node, has_run), now)

    def _refuse_if_unshared(self, number: int, now: float) -> None:
        """A script that stores nothing at checkpoint.url can do with one for each node."""
        node, latest = self._node_pool.nodes[number], self._latest
        if not (why := node.ready.member.unshared) or (latest and number in latest.hosts):
            return
        if self._rules.needs_store or (
            self._recovery.budget.resumes_itself and latest and latest.shares_store
        ):
            refusal = entries.Ended("failed", BAD_INPUT, why)
            if latest is None and (
                self._rules.nodes.allowed[0] > 1 or len(self._node_pool.nodes) == 1
            ):
                self._end(refusal, now)
            else:
                self._out.warn_once(f"a node was refused: {why}")
                self._dismiss(number, refusal, now)

    def _let_go(self, going: events.NodeDraining, now: float) -> None:
        node, controller = self._node_pool.nodes.get(going.node), self._controller
        if node and node.ready.member.is_head:
            self._request_stop(going.signal, now)
        elif self._closing or self._stop or (node and node.going_by):
            return
        elif node is None or not (self._latest and going.node in self._latest.hosts):
            self._dismiss(going.node, endings.GONE, now)
        elif controller and controller.attempt.has_finished(going.node):
            self._dismiss(going.node, endings.GONE, now)
            controller.lose(going.node, "", now)
        else:
            node.going_by = now + self._rules.timeouts.shutdown
            self._going.add(going.node)
            if controller:
                self._signal = signal.Signals(going.signal)
                how = "is being drained" if going.drained else f"got {self._signal.name}"
                controller.attempt.going[going.node] = how
                controller.ask(Action.PAUSE, 0)
                controller.kill_by(node.going_by)

    def _grow_if_possible(self, controller: AttemptController, now: float) -> None:
        attempt, node_pool = controller.attempt, self._node_pool
        if attempt.resize:
            return
        if node_pool.fit > len(attempt.hosts):
            for number in node_pool.nodes.keys() - attempt.hosts.keys():
                self._refuse_if_unshared(number, now)
        nodes = node_pool.can_grow_to(now)
        if nodes > len(attempt.hosts) and controller.may_be_resized():
            controller.end_to_grow(nodes, now)
        else:
            node_pool.tell_membership(attempt, now)

    # Starting

    def _start_if_possible(self, now: float) -> None:
        save_scheduler, node_pool = self._save_scheduler, self._node_pool
        if self._going:
            save_scheduler.flush(now)
            for node in list(self._going):
                if not save_scheduler.uploads.pending or now >= (
                    node_pool.nodes[node].going_by or now
                ):
                    self._dismiss(node, endings.GONE, now)
        if self._going or node_pool.awaited or now < self._recovery.not_before:
            return
        if (chosen := node_pool.choose(self._latest, now)) is None:
            self._wait_for_nodes(now)
            return
        self._too_few_since = None
        if self._enough_since is None:
            self._enough_since = now
        gathering = self._latest is None and now < self._enough_since + self._rules.nodes.gather
        if gathering and len(chosen) < self._rules.nodes.allowed[-1]:
            return
        # What these nodes cannot put together may yet come to them by way of the store.
        if save_scheduler.snapshot_step(set(chosen)) is None:
            save_scheduler.flush(now)
            if save_scheduler.uploads.pending:
                return
        self._start(node_pool.start(chosen), now)

    def _wait_for_nodes(self, now: float) -> None:
        if not self._rules.clustered:
            return
        self._enough_since = None
        if self._too_few_since is None:
            self._too_few_since = now
        self._save_scheduler.flush(now)
        waited, limit = now - self._too_few_since, self._rules.nodes.wait
        if waited > limit:
            membership = self._node_pool.membership(None, now)
            self._end(endings.too_few(membership, limit, has_run=bool(self._attempts)), now)
        elif waited >= _WORTH_TELLING:
            self._node_pool.tell_membership(None, now)

    def _start(self, nodes: list[events.NodeReady], now: float) -> None:
        parts = (self._rules, self._recovery, self._save_scheduler, self._out)
        attempt = start_attempt(nodes, self._attempts, *parts, now)
        self._node_pool.tell_membership(attempt, now)
        self._controller = AttemptController(attempt, *parts)
        self._latest, self._attempts = attempt, self._attempts + 1

    # Ending

    def _request_stop(self, number: int, now: float) -> None:
        if self._stop:
            return
        state = stopped_by(number)
        self._stop, self._signal = state, signal.Signals(number)
        # After Ctrl-C there is a person to decide how long a save may take.
        if state == "preempted":
            self._grace_ends = now + self._rules.timeouts.shutdown
        if self._closing:
            self._closing.deadline = min(self._closing.deadline, self._grace_ends)
        elif self._controller:
            self._controller.ask(Action.PAUSE, 0)
            if state == "preempted":
                self._controller.kill_by(self._grace_ends)
        else:
            self._end(self._without_ray or ending(state), now)

    def _stop_without_ray(self, server: str, now: float) -> None:
        if not self._stop:
            has_others = self._rules.clustered and self._attempts > 0
            self._without_ray = endings.without_ray(server, has_others)
            self._request_stop(signal.SIGTERM, now)

    def _conclude(self, controller: AttemptController, now: float) -> None:
        self._controller, self._may_start = None, True
        attempt, budget = controller.attempt, self._recovery.budget
        causes = self._rules.logs.causes
        controller.record_progress(now)
        if attempt.attempt_times:
            lasted = round(attempt.ending_since - attempt.started, 4)
            self._out.add(entries.AttemptTimed(attempt.number, attempt.attempt_times, lasted))
        found = None if attempt.signalled else exit_blame.judge(attempt, causes)
        paused = bool(attempt.paused())
        cut_short = attempt.signalled or paused or any(e.by_us for e in attempt.exits.values())
        if found and found.stacks:
            self._out.add(events.Stacks(found.stacks, attempt.number))
        if attempt.going and not budget.may_restart:
            self._stop = self._stop or "preempted"  # it would overwrite its own work
        if self._signal and (found or cut_short):
            incident = incident_of(attempt, found, causes) if found else None
            if self._stop != "interrupted" and not self._without_ray:
                incident = endings.preemption(attempt, self._signal, incident, bool(self._stop))
            if self._stop:
                if incident:
                    self._out.add(incident)
                self._end(self._without_ray or ending(self._stop), now)
            elif incident:
                self._signal = None
                self._out.add(*self._recovery.after_plan(attempt, incident))
        elif found:
            self._recover(attempt, found, now)
        elif attempt.leak and paused:
            self._recover(attempt, replace(attempt.leak, step=attempt.step()), now)
        elif attempt.resize and cut_short:
            self._out.add(*self._recovery.after_plan(attempt, endings.resize(attempt)))
        else:
            counted = budget.resumes_itself
            self._end(ending("finished", f"at step {attempt.step()}" if counted else ""), now)

    def _recover(self, attempt: Attempt, case: Diagnosis, now: float) -> None:
        recovery, left_out = self._recovery, None
        case = self._devices.reconsider(attempt, case)
        if suspects_nodes := case.kind not in ("node-lost", "storage", "leak"):
            left_out = self._node_pool.blame(attempt, case.culprits, now)
        if left_out:
            recovery.repeats.allow_one_more()
        for entry in recovery.after(attempt, case, self._save_scheduler.good_step(), now):
            if isinstance(entry, entries.Ended):
                self._end(entry, now)
                return
            if isinstance(entry, entries.StepSkipped):
                self._node_pool.pardon()
            self._out.add(entry)
        if left_out:
            text = f"{left_out} keeps failing, so it is left out"
            self._out.add(entries.Notice(text, warning=True))
        if suspects_nodes:
            self._node_pool.check_again(attempt, case, now)

    def _end(self, ended: entries.Ended, now: float) -> None:
        limit = now + self._rules.timeouts.checkpoint
        self._closing = Closing(
            ended, self._save_scheduler, self._out, limit, self._grace_ends, now
        )
