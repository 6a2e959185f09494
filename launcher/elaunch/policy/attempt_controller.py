"""One attempt from its start to its kill: what its nodes and ranks say, and what follows."""

import signal

from elaunch.policy.attempt import Attempt
from elaunch.policy.diagnosis import exit_blame, startup_errors
from elaunch.policy.diagnosis.attempt_health import AttemptHealth
from elaunch.policy.diagnosis.hang_detector import HangDetector
from elaunch.policy.diagnosis.incidents import incident_of
from elaunch.policy.history import HistoryRecorder
from elaunch.policy.outbox import Outbox
from elaunch.policy.restarts import RestartPolicy, got_going
from elaunch.policy.saving.scheduler import SaveScheduler
from elaunch.policy.saving.snapshot_index import backup_node_of
from elaunch.policy.settings import PolicySettings
from elaunch.protocol import commands, entries, events
from elaunch.protocol.events import Action, Stage
from elaunch.protocol.exit_codes import describe_exit
from elaunch.protocol.text import count, format_duration


def start_attempt(
    nodes: list[events.NodeReady],
    earlier: int,
    rules: PolicySettings,
    recovery: RestartPolicy,
    save_scheduler: SaveScheduler,
    out: Outbox,
    now: float,
) -> Attempt:
    """`earlier` counts the launch's attempts so far."""
    hosts = {ready.node: ready.host for ready in nodes}
    attempt = Attempt(rules.first_attempt + earlier, hosts, rules.workers.per_node, now, now, now)
    attempt.is_first = not earlier
    attempt.shares_store = not any(ready.member.unshared for ready in nodes)
    retry_plan, snapshot = recovery.retry_plan(), save_scheduler.begin_attempt(attempt, now)
    out.add(entries.AttemptStarted(attempt.number, attempt.world_size, recovery.reason))
    for place, node in enumerate(hosts):
        start = commands.Start(
            attempt=attempt.number,
            node_rank=place,
            nodes=len(nodes),
            address=nodes[0].address,
            ports=nodes[0].ports,
            restarts=earlier,
            max_restarts=recovery.budget.allowed,
            retry_plan=retry_plan,
            snapshot=snapshot.step if snapshot else None,
            period=save_scheduler.period,
            after_oom=recovery.after_oom,
            taken_in=snapshot.attempt if snapshot else 0,
            storing=save_scheduler.uploads.pending,
            backup_node=backup_node_of(attempt.nodes, place),
            accelerated=recovery.devices.frameworks,
        )
        out.send([node], start)
    if retry_plan.save_first and snapshot and snapshot.step == retry_plan.step:
        save_scheduler.flush(now)
    return attempt


EXIT_GRACE = 5.0  # for a rank that has raised to run its exit handlers
NO_RANKS = "no ranks are running just now: the run is between two attempts"
_PROGRESS_INTERVAL = 0.5
_SLOW_DEATH = 10.0
_MOST_DIFFERENCES = 8


class AttemptController:
    def __init__(
        self,
        attempt: Attempt,
        rules: PolicySettings,
        recovery: RestartPolicy,
        save_scheduler: SaveScheduler,
        out: Outbox,
    ) -> None:
        self.attempt = attempt
        self._rules, self._recovery, self._save_scheduler, self._out = (
            rules,
            recovery,
            save_scheduler,
            out,
        )
        self._watch = HangDetector(attempt, rules.timeouts, rules.logs.causes)
        self._attempt_health, self._history = AttemptHealth(attempt), HistoryRecorder(attempt)
        self._stored_before = save_scheduler.stored_step
        self._stacks_wanted = False
        self._progress: tuple[entries.Progress, float] | None = None

    def hear(self, event: events.AttemptEvent, now: float) -> None:
        attempt = self.attempt
        match event:
            case events.WorkersStarted():
                host = attempt.hosts[event.node]
                self._out.add(entries.RanksStarted(attempt.number, host, event.pids))
            case events.Heartbeat():
                self._observe(event, now)
            case events.RankReport():
                self._relayed(event.rank, event.message, now)
            case events.HoldReport() if not attempt.is_ending:
                self._out.send_to_all(attempt, attempt.agreement.hear(event))
            case events.InspectionReport():
                self._inspected(event, now)
            case events.MemoryReport():
                self._history.hear(event)
                self._weighed(event, now)
            case events.WaitReport():
                self._history.hear(event)
                self._out.warn_once(self._attempt_health.stragglers.hear(event))
            case events.NodeDiagnostics():
                attempt.surveys[event.node] = event
            case events.WorkerExited():
                self._exited(event, now)
            case events.WorkersStopped() if attempt.uncleared is not None:
                attempt.uncleared.discard(event.node)

    def tick(self, now: float, elapsed: float, stop: signal.Signals | None) -> None:
        attempt = self.attempt
        if attempt.is_ending:
            dying_for = now - attempt.ending_since
            if dying_for - elapsed <= _SLOW_DEATH < dying_for:
                self._warn_of_survivors()
            return
        if self._progress is None or now - self._progress[1] >= _PROGRESS_INTERVAL:
            self.record_progress(now)
        self._limit_lingering(now)
        if attempt.kill_at is not None and now >= attempt.kill_at:
            attempt.overstayed = True
            self.kill(now)
            return
        self._out.send_to_all(attempt, self._watch.tick(attempt.clock(now)))
        if stop:
            self._pass_signal_on(stop, now)
        elif attempt.stepping_since is not None:
            self.save_if_due(now)

    def save_if_due(self, now: float) -> None:
        due = self._save_scheduler.save_due
        if due is not None and due <= now and due != self.attempt.save_answered:
            self.attempt.save_answered = due
            self.ask(Action.SAVE)

    def ask(self, action: Action, orders_read: int | None = None) -> None:
        if not self.attempt.is_ending:
            self._out.send_to_all(self.attempt, self.attempt.agreement.ask(action, orders_read))

    def stored(self, stored: entries.CheckpointStored, now: float) -> None:
        if self._save_scheduler.on_checkpoint_stored(stored, now):
            self._recovery.budget.reward(self.attempt, now)

    def want_stacks(self, native: bool) -> None:
        self._stacks_wanted = True
        if not self.attempt.is_ending:
            self._watch.want_stacks(native)
        else:
            self._answer_stacks(NO_RANKS)

    def may_be_resized(self) -> bool:
        """With the store failing, the ranks might stand still until it is back."""
        return self._recovery.budget.may_restart and not self._save_scheduler.store_is_failing

    def end_to_grow(self, nodes: int, now: float) -> None:
        """Unless this is a bad moment; it will be asked again."""
        attempt = self.attempt
        if attempt.exits or attempt.raised or attempt.leak or not got_going(attempt, now):
            return
        reason = f"growing from {len(attempt.hosts)} to {count(nodes, 'node')}"
        if not self._recovery.budget.resumes_itself:  # as under torchrun, it is killed
            attempt.resize = reason
            self.kill(now)
        elif all(position.stage is Stage.LOOP for position, _ in attempt.live()):
            attempt.resize = reason
            self.ask(Action.PAUSE)

    def lose(self, node: int, reason: str, now: float) -> None:
        attempt = self.attempt
        if attempt.has_finished(node):  # the others may still be exporting or evaluating
            self._watch.drop_inquiry()
            self._out.send_to_all(attempt, attempt.agreement.excuse(node))
        elif attempt.uncleared is None or node in attempt.uncleared:
            attempt.lost[node] = reason
            self.kill(now)
        if attempt.uncleared is not None:
            attempt.uncleared.discard(node)

    def kill_by(self, deadline: float) -> None:
        attempt = self.attempt
        attempt.kill_at = deadline if attempt.kill_at is None else min(attempt.kill_at, deadline)

    def kill(self, now: float) -> None:
        attempt = self.attempt
        if not attempt.is_ending:
            attempt.uncleared, attempt.ending_since = attempt.hosts.keys() - self._out.lost, now
            self._answer_stacks(NO_RANKS)
            self._out.send_to_all(attempt, commands.Kill(attempt.number))

    def record_progress(self, now: float) -> None:
        attempt, measured = self.attempt, self.attempt.measured
        progress = entries.Progress(
            attempt.number,
            attempt.step(),
            measured.total,
            dict(measured.metrics),
            attempt.groups(),
            attempt.attempt_times,
            self._save_scheduler.snapshot_step(),
        )
        if self._progress is None or progress != self._progress[0]:
            self._progress = progress, now
            self._out.add(progress)
        self._out.add(*self._history.phased(progress, now))
        self._out.add(*self._history.sampled(now, ending=attempt.is_ending))

    def _exited(self, exited: events.WorkerExited, now: float) -> None:
        attempt = self.attempt
        attempt.note_exit(exited)
        attempt.attempt_times = exited.attempt_times or attempt.attempt_times
        self._recovery.budget.resumes_itself |= exited.status.uses_api
        if exit_blame.crashed_after_success(exited):
            how = describe_exit(exited.code)
            self._out.warn_once(f"rank {exited.rank} {how} after its script was done")
        if len(attempt.exits) == attempt.world_size:
            self.kill(now)
        # Ranks that were passed a signal may each take their time over it.
        elif exit_blame.left_early(exited) and not attempt.signalled:
            misstarted = startup_errors.reason(attempt, exited.rank)
            self._react(exited.rank, now, grace=startup_errors.GRACE if misstarted else 0)

    def _observe(self, report: events.Heartbeat, now: float) -> None:
        attempt = self.attempt
        before, clock = attempt.observed.get(report.node), attempt.clock(now)
        if before and (report.moves < before.moves or report.activity < before.activity):
            return
        attempt.observed[report.node] = report
        if not before or report.moves > before.moves:
            attempt.moved = attempt.active = clock
        elif report.activity > before.activity:
            attempt.active = clock
        if attempt.suspected_since is not None and attempt.active > attempt.suspected_since:
            self._out.add(entries.HangResolved(attempt.active - attempt.suspected_since))
            attempt.suspected_since = None
        for position, _ in report.groups:
            self._recovery.budget.resumes_itself |= position.uses_api
            if position.stage >= Stage.RENDEZVOUS and attempt.first_arrival is None:
                attempt.first_arrival = clock
            if position.stage is Stage.LOOP and attempt.stepping_since is None:
                attempt.stepping_since = now
                if self._save_scheduler.save_due is None:
                    self._save_scheduler.schedule_save(now)
        if report.attempt_times:
            attempt.attempt_times = report.attempt_times
            self._save_scheduler.on_attempt_times(attempt, now)
            if report.attempt_times.steps > 1 and not attempt.first_step and self._stored_before:
                self._out.warn_once(
                    f"the script has started over, although step {self._stored_before} was saved; "
                    "does it look in another folder each time?"
                )

    def _inspected(self, inspected: events.InspectionReport, now: float) -> None:
        attempt = self.attempt
        ruling = self._watch.hear(inspected, attempt.clock(now))
        if ruling.overview is not None:
            self._answer_stacks(ruling.overview)
        # A rank that has failed is a better explanation, and its own time is running.
        if attempt.is_ending or attempt.signalled or exit_blame.has_failure(attempt):
            return
        if ruling.kill:
            attempt.stall = ruling.kill
            self.kill(now)
        elif ruling.warning:
            attempt.suspected_since = attempt.active
            incident = incident_of(attempt, ruling.warning, self._rules.logs.causes)
            stacks = events.Stacks(ruling.warning.stacks, attempt.number)
            self._out.add(stacks, entries.HangSuspected(incident))

    def _weighed(self, weighed: events.MemoryReport, now: float) -> None:
        attempt = self.attempt
        time_to_stop, planned = (
            self._watch.usual_pause + self._save_scheduler.save_seconds,
            attempt.leak,
        )
        self._out.warn_once(self._attempt_health.weigh(weighed, attempt.clock(now), time_to_stop))
        if attempt.leak and not planned:
            self.ask(Action.PAUSE)

    def _relayed(self, rank: int, message: events.RankMessage, now: float) -> None:
        attempt = self.attempt
        match message:
            case events.MetricsReport():
                attempt.measured = attempt.measured.followed_by(message)
                self._out.add(*self._history.measured(message))
                if self._attempt_health.wants_check(message.metrics, now):
                    self.ask(Action.CHECK)
            case events.LogMessage(once=True):
                self._out.warn_once(message.text)
            case events.LogMessage():
                self._out.add(entries.Notice(message.text, message.warning))
            case events.Restored():
                self._restored(message, now)
            case events.Saved(size=None):
                self._save_scheduler.on_save_failed(now)
            case events.Saved(size=int(size)):
                stored = entries.CheckpointStored(
                    attempt.number, message.step, message.seconds, size, place=message.place
                )
                self.stored(stored, now)
            case events.ActionRequest():
                self.ask(message.action, message.orders_read)
            case events.ExceptionReport():
                attempt.raised.setdefault(rank, message)
                self._react(rank, now, EXIT_GRACE)
            case events.ExitCalled():
                attempt.leaving.setdefault(rank, (message, now))
            case events.NonFiniteState():
                attempt.poisoned = message
                self.kill(now)
            case events.RendezvousEntered():
                attempt.addresses[rank] = message.address
            case events.RankFacts():
                for line in attempt.differences.add(rank, message.facts)[:_MOST_DIFFERENCES]:
                    self._out.warn_once(line)
            case events.BatchRows():
                attempt.drew[rank, message.size] = message

    def _restored(self, restored: events.Restored, now: float) -> None:
        self.attempt.first_step, setback = restored.step, self._recovery.setback
        if restored.source != entries.FROM_MEMORY:
            self._save_scheduler.stored_step = restored.step
        self._recovery.repeats.skipped |= restored.skipped
        lost = max(0, setback.step - restored.step) if setback else None
        seconds = now - setback.time if setback else None
        resumed = entries.Resumed(
            self.attempt.number,
            restored.step,
            restored.source,
            lost,
            seconds,
            restored.by_framework,
            restored.from_peers,
        )
        self._out.add(resumed)

    def _react(self, failed_rank: int, now: float, grace: float) -> None:
        attempt = self.attempt
        if not attempt.is_ending and (line := exit_blame.timeout_of(attempt, failed_rank)):
            case = self._watch.explain_timeout(failed_rank, line, attempt.clock(now))
            attempt.stall = attempt.stall or case
        # A victim's culprit may still be in a `finally`, and killing it would lose its error.
        if exit_blame.is_victim(attempt, failed_rank):
            grace = self._rules.timeouts.shutdown
        if grace:
            self.kill_by(now + grace)
        else:
            self.kill(now)

    def _limit_lingering(self, now: float) -> None:
        attempt = self.attempt
        if attempt.signalled:
            return
        for rank, (_, since) in attempt.leaving.items():
            if rank not in attempt.exits:
                self.kill_by(since + EXIT_GRACE)
        # The ranks would wait until the step is stored, but the next attempt has it from memory.
        if (
            attempt.resize
            and self._save_scheduler.newest_snapshot_of(attempt) >= attempt.agreement.pause_at
        ):
            self.kill_by(now)
        if (attempt.leak or attempt.resize) and attempt.paused():
            self.kill_by(now + self._rules.timeouts.shutdown)
        # Victims wait for a culprit to show itself, and one that has ended already will not.
        if attempt.kill_at is not None and exit_blame.only_victims(attempt) and attempt.quitters():
            self.kill_by(now)

    def _pass_signal_on(self, stop: signal.Signals, now: float) -> None:
        """With no rank in its loop there is no step to wait for."""
        attempt = self.attempt
        stages = {position.stage for position, _ in attempt.live()}
        # A hold is answered with fresh positions, so they can be trusted once it is over.
        if attempt.signalled or attempt.agreement.holding or stages & {Stage.LOOP, Stage.LEFT_LOOP}:
            return
        self.kill_by(now + self._rules.timeouts.shutdown)
        if not attempt.paused():
            attempt.signalled = True
            self._out.send_to_all(attempt, commands.ForwardSignal(attempt.number, stop.value))

    def _warn_of_survivors(self) -> None:
        if ranks := list(self.attempt.live_by_rank()):
            self._out.warn_once(
                f"{self.attempt.who(ranks)} did not die of SIGKILL in "
                f"{format_duration(_SLOW_DEATH)}: a disk or a driver holds it in the kernel, and "
                "the run waits for that"
            )

    def _answer_stacks(self, text: str) -> None:
        if self._stacks_wanted:
            self._stacks_wanted = False
            self._out.add(events.Stacks(text, None))
