"""The real policy and each rank's real spike watch, around a model of training and of the store."""

import dataclasses
import random
import types

import msgspec
from scenario import WORKERS, Scenario, looping, ready, rules

from elaunch.checkpoint import pruning, values
from elaunch.checkpoint.tree_nodes import KeyedNode, PerRankNode
from elaunch.policy.run import Policy
from elaunch.protocol import commands, entries, events
from elaunch.protocol.events import Action, RankStatus, Stage
from elaunch.protocol.intervals import passes
from elaunch.protocol.plan import NodeConfig, RankContext
from elaunch.protocol.retention import steps_covering
from elaunch.protocol.steering import RewindStore, StoreRewound
from elaunch.system.status_page import StatusPage
from elaunch.worker.spike_watch import SpikeWatch


@dataclasses.dataclass
class Faults:
    miscalculations: dict = dataclasses.field(default_factory=dict)  # the rank, by step; each once
    bad_batches: tuple = ()  # steps
    bad_gradients: tuple = ()  # steps whose own loss is as usual
    crashes: set = dataclasses.field(default_factory=set)  # steps; each once
    harder_from: int | None = None  # a step from which the data gives a far higher loss
    drift: float = 0.0  # how much the kernels' results vary
    averaged: bool = False  # Every rank commits the mean loss.
    with_loss: range = range(1 << 20)  # ranks


class SpikingJob(Scenario):
    snapshot_period = 0  # steps
    pace = 0.0  # the seconds of a step

    def __init__(self, faults, steps=200, nodes=1, every=20, keep=3, fewest_nodes=None, **restart):
        super().__init__(nodes)
        settings = rules(nodes, every=every, max_restarts=100)
        restart = {"on_spike": "rollback", "max_skips": 10, **restart}
        self.settings = dataclasses.replace(
            settings,
            restart=msgspec.structs.replace(settings.restart, **restart),
            checkpoint=msgspec.structs.replace(settings.checkpoint, keep=keep),
            nodes=NodeConfig(tuple(range(fewest_nodes or nodes, nodes + 1)), gather=5),
            run="runs/it",
        )
        self.policy, self.outputs = Policy(self.settings), []
        self.faults, self.steps, self.ranks = faults, steps, range(nodes * WORKERS)
        self.store = {}  # by step: the damage, whether there ever was any, and the ranks' extras
        self.skipped, self.is_spoilt = frozenset(), False
        self.starts = []  # the step of each attempt
        self._snapshots, self._rewinds = {}, 0
        self.tell(*map(ready, self.nodes))

    def run(self):
        for _ in range(40):
            if self.policy.ended:
                return self
            self.run_attempt()
        raise AssertionError("the run never ends")

    def run_attempt(self):
        self._run_ranks(self.all(commands.Start)[-1])
        self.clears()
        for order in self.all(RewindStore)[self._rewinds :]:
            self._rewind(order.rewind)
        self.wait(6)

    def _run_ranks(self, start):
        step, plan = start.snapshot or max(self.store, default=0), start.retry_plan
        source = self._snapshots if start.snapshot else self.store
        self._damage, self.is_spoilt, stored = source.get(step, (0.0, False, None))
        self.starts.append(step)
        context = RankContext(None, start.attempt, plan, on_spike=self.settings.restart.on_spike)
        sent, page = [], StatusPage()
        links = [
            types.SimpleNamespace(
                send=lambda it, rank=rank: sent.append((rank, it)), end_reports=[], page=page
            )
            for rank in self.ranks
        ]
        watches = [SpikeWatch(context, rank, links[rank]) for rank in self.ranks]
        if stored:
            for watch in watches:
                watch.restore(stored)
            self.says(
                0,
                events.Restored(
                    step,
                    entries.FROM_MEMORY if start.snapshot else "url",
                    stored_steps=tuple(sorted(self.store)),
                ),
            )
        seen = len(self.outputs)
        while step < self.steps:
            if step in self.faults.crashes:
                self.faults.crashes.remove(step)
                self.exits(0, 1, at=looping(step))
                return
            if step == plan.step:
                sent += [(rank, events.BatchRows(step, 1000, [step + rank])) for rank in self.ranks]
            for rank, loss in enumerate(
                [None] * len(watches) if step in plan.skip else self._train(step)
            ):
                watches[rank].add(step, {"loss": loss} if rank in self.faults.with_loss else {})
            step += 1
            is_due = step % self.settings.checkpoint.every.steps == 0
            if is_due or step == self.steps or watches[0].wants_checkpoint(step - 1, step):
                self._save(step, watches)
            elif passes(step - 1, step, self.snapshot_period) and not any(
                watch.holds_snapshot(step) for watch in watches
            ):
                self._snapshots[step], held = (
                    self._state(step, watches),
                    (events.HeldSnapshot(step),),
                )
                self.tell(*(events.SnapshotsHeld(node, start.attempt, held) for node in self.nodes))
            self.now += self.pace
            self.stand(*[looping(step)] * len(watches))
            while sent:
                self.says(*sent.pop(0))
            new, seen = (
                [getattr(it, "command", it) for it in self.outputs[seen:]],
                len(self.outputs),
            )
            if any(isinstance(each, commands.Kill) for each in new):
                return
            for hold in {each for each in new if isinstance(each, commands.Hold)}:
                self.tell(
                    *(events.HoldReport(n, start.attempt, hold.round, step) for n in self.nodes)
                )
            if any(Action.REPORT in getattr(each, "actions", ()) for each in new):
                for watch in watches:
                    watch.report()
        page.set_step(step)
        page.set_stage(Stage.AFTER_LOOP)
        for rank, link in enumerate(links):
            link.end_reports.pop()()
            while sent:
                self.says(*sent.pop(0))
            self.exits(rank, 0, at=RankStatus(Stage.AFTER_LOOP, step, uses_api=True, done=True))

    def _train(self, step):
        faults, losses = self.faults, []
        culprit = faults.miscalculations.pop(step, None)
        for rank in self.ranks:
            loss = 2 + random.Random(f"{step} {rank}").gauss(0, 0.1) + self._damage
            loss *= 1 + faults.drift * random.Random(f"{self.attempt} {step} {rank}").gauss(0, 1)
            loss *= 20 if faults.harder_from is not None and step >= faults.harder_from else 1
            losses.append(loss * (1e6 if rank == culprit or step in faults.bad_batches else 1))
        self._damage *= 0.8
        if culprit is not None or step in faults.bad_batches or step in faults.bad_gradients:
            self._damage, self.is_spoilt = 1e4, True
        return [sum(losses) / len(losses)] * len(losses) if faults.averaged else losses

    def _state(self, step, watches):
        by_rank = [watch.extras(step) for watch in watches]
        items = [
            (key, PerRankNode([values.encode(extras[key].value) for extras in by_rank]))
            for key in by_rank[0]
        ]
        return self._damage, self.is_spoilt, types.SimpleNamespace(extras=KeyedNode("dict", items))

    def _save(self, step, watches):
        self.store[step] = self._state(step, watches)
        kept = set(sorted(self.store)[-self.settings.checkpoint.keep :])
        for span in pruning.spans_of(self.store[step][2]):
            kept |= steps_covering(self.store, *span)
        self.store = {each: self.store[each] for each in kept}
        self.says(0, events.Saved(step, 0.1, 100))

    def _rewind(self, rewind):
        self._rewinds += 1
        self.store = {step: each for step, each in self.store.items() if step <= rewind.step}
        self.skipped = self.skipped - rewind.unskip | rewind.skip
        newest, skipped = max(self.store, default=0), tuple(sorted(self.skipped))
        rewound = entries.Rewound(self._rewinds, rewind.step, newest, "spike", skipped=skipped)
        self.tell(StoreRewound(rewound))
