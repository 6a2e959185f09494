"""The real policy among simulated nodes, over a network that loses, delays and repeats its calls.

The lines between them and each node's shelf of snapshots are the real ones too. The simulator knows
what is true, and asserts as it goes that the policy's word matches it.
"""

import collections
import heapq
import itertools
import signal
from dataclasses import dataclass

from scene import WORKERS
from simulated_job import Job
from simulated_node import Agent

from elaunch.policy.outbox import Dismiss, Replace, Send
from elaunch.policy.run import Policy
from elaunch.protocol import entries, events
from elaunch.protocol.plan import NodeIdentity
from elaunch.protocol.reliable_link import ReliableLink

TURN = 0.25
CALM_AFTER, STUCK_AFTER = 40.0, 600.0  # nothing new goes wrong after the first


@dataclass
class Machine:
    number: int  # 0 is the head's
    back_at: float | None  # None while it has an agent
    cut_until: float = 0.0


class Simulator:
    def __init__(self, chance, rules, machines, hazards, steps=30):
        """`hazards` are the chances in each turn, by kind of fault."""
        self.chance, self.rules, self.hazards, self.steps = chance, rules, hazards, steps
        self.policy, self.now = Policy(rules), 0.0
        self.journal, self.seen = [], collections.Counter()
        self.jobs = {}  # by attempt
        self.store = {0: None}  # the attempt that made it, by step
        self.uploaded = collections.defaultdict(set)  # the places of the parts, by write
        self.machines = [Machine(n, chance.random() * 8 * (n > 0)) for n in range(machines)]
        self.agents, self.lines, self.gone = {}, {}, {}
        self._ids, self._agenda, self._serial = itertools.count(), [], itertools.count()

    def run(self):
        while not self.policy.ended:
            self.now += TURN
            assert self.now < STUCK_AFTER, "the policy is stuck"
            for agent in list(self.agents.values()):
                agent.turn()
            while self._agenda and self._agenda[0][0] <= self.now:
                heapq.heappop(self._agenda)[2]()
            if self.jobs:
                self.jobs[max(self.jobs)].turn()
            for machine in self.machines:
                if machine.back_at is not None and self.now >= max(
                    machine.back_at, machine.cut_until
                ):
                    self._start_agent(machine)
            if self.now < CALM_AFTER:
                self._do_harm()
            self.tell(events.Tick())
        return self.journal[-1]

    def later(self, seconds, action):
        heapq.heappush(self._agenda, (self.now + seconds, next(self._serial), action))

    def happens(self, kind):
        fires = self.now < CALM_AFTER and self.chance.random() < self.hazards.get(kind, 0)
        self.seen[kind] += fires
        return fires

    def is_cut_off(self, agent):
        return self.now < agent.machine.cut_until

    # The network

    def transmit(self, agent, deliver):
        if self.is_cut_off(agent) or self.happens("lost"):
            return
        for _ in range(1 + self.happens("repeated")):
            self.later(self.chance.random() * (3 if self.happens("late") else 0.2), deliver)

    def receive(self, agent, envelope):
        if line := self.lines.get(agent.node):
            for event in line.open(envelope):
                self.tell(event)
            self._call(agent.node)

    def _call(self, node):
        if node in self.lines and (agent := self.agents.get(node)):
            envelope = self.lines[node].envelope()
            self.transmit(agent, lambda: agent.receive(envelope))

    # The supervisor's loop

    def tell(self, event):
        for output in self.policy.handle(event, self.now):
            assert not (self.journal and isinstance(self.journal[-1], entries.Ended))
            if isinstance(output, Send):
                self.lines[output.node].put(output.command)
                self._call(output.node)
            elif isinstance(output, Replace | Dismiss):
                self.gone[output.node] = type(output)
                del self.lines[output.node]
                agent = self.agents.get(output.node)
                if agent and not self.is_cut_off(agent):
                    self.end_agent(agent, told=False)
            elif not isinstance(output, events.Stacks):
                self._record(output)

    def _record(self, entry):
        self.journal.append(entry)
        if isinstance(entry, entries.AttemptStarted):
            assert not any(agent.ranks for agent in self.agents.values()), "two live attempts"
            assert entry.world_size // WORKERS in self.rules.nodes.allowed
            self.jobs[entry.attempt] = Job(self, entry.attempt, entry.world_size // WORKERS)
        elif isinstance(entry, entries.CheckpointStored):
            assert entry.step in self.store, "said to be stored, and is not"

    # Nodes and their faults

    def _start_agent(self, machine):
        machine.back_at, node = None, next(self._ids)
        member = NodeIdentity(f"host{machine.number}", None, is_head=not machine.number)
        self.lines[node], self.agents[node] = ReliableLink(), Agent(self, node, machine, member)

    def end_agent(self, agent, told):
        """Its ranks die with it. Only if it is `told` does the supervisor learn of it at once."""
        if self.agents.pop(agent.node, None) is None:
            return
        if agent.job:
            agent.job.faults.append(None)
        agent.ranks.clear()
        agent.machine.back_at = self.now + self.chance.random() * 10 * bool(agent.machine.number)
        if told and not self.is_cut_off(agent):
            self.later(0.1, lambda: self.tell(events.NodeLost(agent.node, "its agent died")))

    def _do_harm(self):
        if self.happens("signal"):
            self.tell(events.Signalled(self.chance.choice([signal.SIGTERM, signal.SIGINT])))
        if not self.agents:
            return
        agent = self.chance.choice(list(self.agents.values()))
        if self.happens("agent dies"):
            self.end_agent(agent, told=True)
        elif agent.member.is_head:
            return
        elif self.happens("power cut"):
            self.end_agent(agent, told=False)
        elif self.happens("partition"):
            agent.machine.cut_until = self.now + self.chance.random() * 12
        elif self.happens("preemption"):
            agent.emit(events.NodeDraining(agent.node))
