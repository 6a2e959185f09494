"""A model of nodes, ranks and a slow network, which drives the real policy."""

import collections
import heapq
import itertools
import signal

from elaunch import entries, events
from elaunch.config import cause_files, settings
from elaunch.events import Action, Position, Stage
from elaunch.plan import Diagnosis, Restarts
from elaunch.supervisor.policy.machine import Policy
from elaunch.supervisor.policy.outbox import Replace, Send
from elaunch.supervisor.policy.rules import Rules

WORKERS = 2
DIAGNOSIS = Diagnosis(cause_files.load(None), (), 1 << 20, None, (), ("elaunch", "train.py"))


def rules(nodes=1, max_restarts=None, every="auto", max_skips=None, **timeouts):
    given = settings.Settings(timeouts=settings.TimeoutSettings(**timeouts))
    given.checkpoint.every = every
    checkpoints = settings.checkpoints(given, "url")
    restarts = Restarts(max_restarts, reset_after=3600, max_skips=max_skips)
    return Rules(
        restarts, settings.timeouts(given), checkpoints, DIAGNOSIS, WORKERS, 0, nodes, nodes
    )


def ready(node):
    return events.NodeReady(node, f"host{node}", "10.0.0.1", (1, 2))


class Node:
    def __init__(self):
        self.attempt = None
        self.steps = {}  # of the live ranks
        self.held = False
        self.orders = []
        self.moves = 0
        self.snapshots = ()  # they outlast an attempt


class Cluster:
    """Each link keeps its order, as Ray's do. Links differ in delay, and may repeat a message."""

    def __init__(self, random, nodes, max_restarts, total_steps):
        self.random, self.total = random, total_steps
        self.policy = Policy(rules(nodes, max_restarts, every="2s"))
        self.now, self.journal = 0.0, []
        self.faults = collections.defaultdict(
            list
        )  # by attempt: (time, rank), with None for a node
        self.restored = collections.defaultdict(set)  # by attempt: the nodes' snapshots
        self.nodes, self._ids = {}, itertools.count()
        self._mail, self._serial = [], itertools.count()
        self._link_free = collections.defaultdict(float)
        for _ in range(nodes):
            self._add_node()

    def run(self, crash_rate, loss_rate, signal_at):
        for turn in range(20_000):
            self.now += 0.25
            while self._mail and self._mail[0][0] <= self.now:
                heapq.heappop(self._mail)[2]()
            for number, node in list(self.nodes.items()):
                self._work(number, node, crash_rate, loss_rate)
            if turn == signal_at:
                self._tell(events.Signalled(interrupt=self.random.random() < 0.5))
            self._tell(events.Tick())
            if self.policy.ended:
                return self.journal[-1]
        raise AssertionError("the policy is stuck")

    def _tell(self, event):
        for output in self.policy.handle(event, self.now):
            assert not (self.journal and isinstance(self.journal[-1], entries.Ended))
            if isinstance(output, Send):
                self._post(("to", output.node), lambda o=output: self._obey(o.node, o.command))
            elif isinstance(output, Replace):
                self.nodes.pop(output.node, None)
                self._add_node()
            elif not isinstance(output, events.Stacks):
                if isinstance(output, entries.AttemptStarted):
                    assert not any(node.steps for node in self.nodes.values()), "two live attempts"
                self.journal.append(output)

    def _post(self, link, deliver):
        self._link_free[link] = max(self._link_free[link], self.now + self.random.random())
        heapq.heappush(self._mail, (self._link_free[link], next(self._serial), deliver))

    def _emit(self, event):
        self._post(("from", event.node), lambda: self._tell(event))
        if self.random.random() < 0.1 and not isinstance(event, events.NodeReady | events.Shelved):
            self._post(
                ("echo", next(self._serial)),
                lambda: self._post(("from", event.node), lambda: self._tell(event)),
            )

    def _add_node(self):
        number = next(self._ids)
        self.nodes[number] = Node()
        self._emit(ready(number))

    def _exit(self, number, rank, code, by_us=False, stage=Stage.LOOP):
        node = self.nodes[number]
        position = Position(stage, node.steps.pop(rank), uses_api=True)
        self._emit(
            events.Exited(number, node.attempt, rank, code, self.now, by_us, position, [], "")
        )

    def _obey(self, number, command):
        node = self.nodes.get(number)
        if node is None:
            return
        if isinstance(command, events.Start):
            assert node.attempt is None
            node.attempt, node.held, node.orders = command.attempt, False, []
            assert command.snapshot in (None, *node.snapshots), "a snapshot that the node lacks"
            self.restored[command.attempt].add(command.snapshot)
            node.snapshots = () if command.snapshot is None else (command.snapshot,)
            ranks = range(command.node_rank * WORKERS, (command.node_rank + 1) * WORKERS)
            node.steps = dict.fromkeys(ranks, command.snapshot or 0)
            return
        if isinstance(command, events.Flush):
            assert command.step in node.snapshots
            self._emit(events.Written(number, 0, command.step, 1, 0.1, 0.01))
            self._emit(events.Flushed(number, command.step))
            return
        assert command.attempt == node.attempt
        match command:
            case events.Hold():
                node.held = True
                step = max(node.steps.values(), default=0)
                self._emit(events.Held(number, node.attempt, command.round, step))
            case events.Order():
                assert all(step < command.step for step in node.steps.values()), "a missed order"
                node.held = False
                node.orders.append(command)
            case events.Settle():
                assert command.step in node.snapshots, "settled before this node had it"
                node.snapshots = tuple(step for step in node.snapshots if step >= command.step)
            case events.Inspect():
                self._emit(events.Inspected(number, node.attempt, command.round, []))
            case events.Forward():
                for rank in list(node.steps):
                    self._exit(number, rank, -command.signal)
            case events.Kill():
                for rank in list(node.steps):
                    self._exit(number, rank, -signal.SIGKILL, by_us=True)
                self._emit(events.Cleared(number, node.attempt))
                node.attempt = None
                self._emit(ready(number))

    def _work(self, number, node, crash_rate, loss_rate):
        if node.steps and self.random.random() < loss_rate:
            self.faults[node.attempt].append((self.now, None))
            del self.nodes[number]
            if self.random.random() < 0.5:  # otherwise it just falls silent
                self._post(("from", number), lambda: self._tell(events.NodeLost(number, "gone")))
            return
        for rank in list(node.steps):
            if self.random.random() < crash_rate:
                self.faults[node.attempt].append((self.now, rank))
                self._exit(number, rank, 1)
            elif not node.held and self.random.random() < 0.7:
                self._step(number, node, rank)
        groups = [(Position(Stage.LOOP, step, True), [rank]) for rank, step in node.steps.items()]
        self._emit(events.Observed(number, node.attempt, groups, node.moves))

    def _step(self, number, node, rank):
        node.steps[rank] += 1
        node.moves += 1
        step = node.steps[rank]
        actions = {
            action for order in node.orders if order.step == step for action in order.actions
        }
        if actions and rank == 0:
            self._emit(events.Relayed(number, node.attempt, rank, events.Saved(step, 0.1, 1)))
        last = len(node.steps) == WORKERS and min(node.steps.values()) == step
        if last and step % 3 == 0 and step < self.total and len(node.snapshots) < 3:
            node.snapshots += (step,)
            self._emit(events.Shelved(number, node.snapshots))
        if Action.PAUSE in actions:
            self._exit(number, rank, 0, stage=Stage.PAUSED)
        elif step == self.total:
            self._exit(number, rank, 0, stage=Stage.AFTER_LOOP)
