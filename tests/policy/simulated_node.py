"""A simulated agent, with a real shelf. Its ranks move as their `Job` says."""

import signal

from scene import WORKERS

from elaunch.policy.outbox import Replace
from elaunch.protocol import commands, events
from elaunch.protocol.events import Action, RankStatus, Stage
from elaunch.protocol.reliable_link import ReliableLink
from elaunch.snapshots.messages import Filled, Reserve
from elaunch.snapshots.slot_table import SlotState, SlotTable


class Agent:
    def __init__(self, world, node, machine, member):
        self.world, self.node, self.machine, self.member = world, node, machine, member
        self.line = ReliableLink(world.now)
        self.job, self.place, self.start = None, 0, None
        self.ranks, self.holds, self.orders = set(), 0, []
        self.slot_table, self.answer, self.written = SlotTable(1), None, None
        self.slot_table.max_slots = 3
        self.parts = {}  # by slot: the attempt, step and place of what it holds
        self.copies = set()  # the same, of the node before it
        self.told = None
        self._say_ready()

    @property
    def is_alive(self):
        return self.node in self.world.agents

    def emit(self, event):
        self.line.put(event, self.world.now)

    def turn(self):
        world = self.world
        if not self.member.is_head and world.now - self.line.last_contact > world.rules.nodes.lease:
            world.seen["lease ran out"] += 1
            world.end_agent(self, told=True)
            return
        self._keep()
        job = self.job
        groups = [(job.position(), sorted(self.ranks))] if job and self.ranks else []
        moves, attempt_times = (
            (job.step, job.attempt_times() if not self.place else None) if job else (0, None)
        )
        self.emit(
            events.Heartbeat(
                self.node, job and job.attempt, groups, moves, attempt_times=attempt_times
            )
        )
        envelope = self.line.envelope()
        world.transmit(self, lambda: world.receive(self, envelope))

    def receive(self, envelope):
        for command in self.line.open(envelope) if self.is_alive else ():
            self._obey(command)

    def exit(self, rank, code, stage=Stage.LOOP, by_us=False, lines=()):
        self.ranks.remove(rank)
        at = RankStatus(stage, self.job.step, uses_api=True)
        facts = (rank, code, self.world.now, by_us, at, list(lines), "")
        self.emit(events.WorkerExited(self.node, self.job.attempt, *facts))

    def say(self, message):
        self.emit(events.RankReport(self.node, self.job.attempt, self.place * WORKERS, message))

    def _say_ready(self):
        self.emit(events.NodeReady(self.node, self.member.name, "10.0.0.1", (1, 2), self.member))

    def _obey(self, command):
        world, slot_table = self.world, self.slot_table
        match command:
            case commands.Start():
                self._begin(command)
            case commands.CheckHealth():
                self.emit(
                    events.HealthReport(self.node, "no disk" if world.happens("unfit") else None)
                )
            case commands.Upload():
                self._upload(command)
            case commands.Commit():
                self._chore(lambda: self._commit(command))
            case commands.ReleaseSnapshot():
                slot_table.release(command.step)
                self.written = command.step if command.stored else self.written
            case commands.DropSnapshot() if command.attempt == self.start.attempt:
                world.seen["dropped"] += 1
                slot_table.drop(command.step)
            case _ if not self.job or command.attempt != self.job.attempt:
                pass
            case commands.SnapshotGood():
                slot_table.settle(command.step)
                self.copies = {copy for copy in self.copies if copy[1] >= command.step}
            case commands.Hold():
                self.holds += 1
                self.emit(
                    events.HoldReport(self.node, command.attempt, command.round, self.job.step)
                )
            case commands.StepOrder():
                in_time = self.job.step < command.step or self.job.step == self.job.first_step
                assert in_time, "an order came too late"
                self.orders.append(command)
            case commands.Inspect():
                self.emit(events.InspectionReport(self.node, command.attempt, command.round, []))
            case commands.ForwardSignal():
                for rank in sorted(self.ranks):
                    self.exit(rank, -command.signal)
            case commands.Kill():
                self._clear()

    def _begin(self, start):
        assert self.job is None, "started twice"
        self.job, self.place, self.start = self.world.jobs[start.attempt], start.node_rank, start
        self.ranks = set(range(self.place * WORKERS, (self.place + 1) * WORKERS))
        self.holds, self.orders, self.written = 0, [], None
        self.slot_table.begin_attempt(start.snapshot, start.taken_in, start.storing)
        self.copies = {copy for copy in self.copies if copy[:2] == (start.taken_in, start.snapshot)}
        self.job.agents[self.place] = self

    def _clear(self):
        for rank in sorted(self.ranks):
            self.exit(rank, -signal.SIGKILL, by_us=True)
        self.slot_table.end_attempt()
        for slot in self.slot_table.slots:
            self._seal(slot, self.job)
            slot.backed_up = bool(slot.backed_up)
        self._keep()
        self.emit(events.WorkersStopped(self.node, self.job.attempt))
        self.job = None
        self._say_ready()

    # Snapshots

    def ask_for_slot(self, due):
        self.answer = None
        self.slot_table.request(
            0, Reserve(self.job.step, int(due or not self.world.happens("skip")), due)
        )
        self._keep()

    def has(self, attempt, step):
        """The places whose part of that snapshot is here."""
        slot = self.slot_table.find_good(step)
        found = [*self.copies, *([self.parts[slot]] if slot else [])]
        return {place for *which, place in found if which == [attempt, step]}

    def _keep(self):
        slot_table, job = self.slot_table, self.job
        if new := slot_table.add_slot_if_needed():
            new.state = SlotState.FREE
        for _, slot in slot_table.answer_requests():
            self.answer = bool(slot)
            if slot:
                self.parts[slot], slot.attempt = (job.attempt, job.step, self.place), job.attempt
                slot_table.mark_filled(0, Filled(job.step, 0, 0, [], 0, True, True))
                self._chore(lambda slot=slot: self._seal(slot, job))
        if self.start and (news := (slot_table.held, slot_table.passed_step)) != self.told:
            self.told = news
            self.emit(events.SnapshotsHeld(self.node, self.start.attempt, *news, cost=0.01))

    def _seal(self, slot, job):
        if slot.state is not SlotState.SEALING or slot.attempt != job.attempt:
            return
        flaw = (
            job.flaw if job.flaw and job.flaw[1] == self.place and job.flaw[2] <= slot.step else ""
        )
        if flaw and flaw[0] == "nan":
            needs = Action.SAVE if slot.due else Action.CHECK
            self.slot_table.free(slot)
            self.emit(events.SnapshotFailed(self.node, job.attempt, needs))
            return
        slot.state, slot.digest, slot.backed_up = SlotState.GOOD, "odd" if flaw else "", False
        backup_node, part = self.world.agents.get(self.start.backup_node), self.parts[slot]
        if backup_node and not (self.world.is_cut_off(self) or self.world.is_cut_off(backup_node)):
            slot.backed_up = None

            def leave_copy():
                is_kept = backup_node.is_alive and backup_node.start.attempt == job.attempt
                backup_node.copies |= {part} if is_kept else set()
                if slot.backed_up is None and self.parts[slot] == part:
                    slot.backed_up = is_kept

            self._chore(leave_copy)

    def _upload(self, upload):
        slot = self.slot_table.hold_for_upload(upload.step) if upload.turn else None
        parts = [self.parts[slot]] if slot else []
        parts += [copy for copy in self.copies if upload.copy and copy[1] == upload.step]

        def done():
            if self.world.happens("store fails"):
                self.emit(events.UploadFailed(self.node, upload.write, "the store is down"))
                return
            self.world.uploaded[upload.write] |= set(parts)
            self.emit(events.Uploaded(self.node, upload.write, ()))

        if len(parts) < bool(upload.turn) + upload.copy:
            self.emit(events.UploadFailed(self.node, upload.write, None))
        else:
            self.world.seen["stored from a copy"] += upload.copy
            self._chore(done, most=2.0)

    def _commit(self, commit):
        world, parts = self.world, self.world.uploaded[commit.write]
        # One that is dismissed may not have heard of it yet, and still holds its lease.
        assert world.gone.get(self.node) is not Replace, "a lost node has committed"
        ((attempt, step),) = {part[:2] for part in parts}
        assert len(parts) == world.jobs[attempt].nodes, "a part was not written"
        assert world.jobs[attempt].is_good(step), "a step that is not good was stored"
        world.store.setdefault(step, attempt)
        self.emit(events.Committed(self.node, commit.write, 1))

    def _chore(self, work, most=0.4):
        self.world.later(self.world.chance.random() * most, lambda: self.is_alive and work())
