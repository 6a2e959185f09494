"""The real policy on a clock that the test moves, with nodes that say what the test says."""

from elaunch import commands, entries, events
from elaunch.config import cause_files, checked, settings
from elaunch.events import Position, Stage
from elaunch.findings import Finding
from elaunch.plan import Diagnosis, Nodes, Restarts
from elaunch.supervisor.policy.machine import Policy
from elaunch.supervisor.policy.outbox import Send
from elaunch.supervisor.policy.rules import Rules

PEER = "RuntimeError: [pair.cc:547] Connection closed by peer [127.0.0.1]:4242"
WORKERS = 2
DIAGNOSIS = Diagnosis(cause_files.load(None), (), 1 << 20, None, (), ("elaunch", "train.py"))


def rules(nodes=1, max_restarts=None, every="auto", max_skips=None, **timeouts):
    given = settings.Settings(timeouts=settings.TimeoutSettings(**timeouts))
    given.checkpoint.every = every
    checkpoints = checked.checkpoints(given, "url")
    restarts = Restarts(max_restarts, reset_after=3600, max_skips=max_skips)
    facts = (restarts, checked.timeouts(given), checkpoints, DIAGNOSIS, WORKERS)
    return Rules(*facts, nodes=Nodes((nodes,), silence=600 if nodes == 1 else 30))


def ready(node):
    return events.NodeReady(node, f"host{node}", "10.0.0.1", (1, 2))


def looping(step, **more):
    return Position(Stage.LOOP, step, uses_api=True, stepping=step > 0, **more)


def ranks_of(node):
    return range(node * WORKERS, (node + 1) * WORKERS)


class Scene:
    tick = 1  # seconds

    def __init__(self, nodes=1, **settings):
        self.policy, self.nodes = Policy(rules(nodes, **settings)), range(nodes)
        self.now, self.moves, self.outputs = 0.0, 0, []
        self.activity, self.findings = 0, {}  # what an inspection finds, by rank
        self.tell(*map(ready, self.nodes))

    @property
    def attempt(self):
        return self.all(entries.AttemptStarted)[-1].attempt

    def tell(self, *told):
        for event in told:
            outputs = self.policy.handle(event, self.now)
            self.outputs += outputs
            for sent in outputs:
                if isinstance(sent, Send) and isinstance(sent.command, commands.Inspect):
                    self.inspect(sent.node, sent.command)

    def inspect(self, node, command):
        found = [self.findings.get(rank, Finding(rank)) for rank in ranks_of(node)]
        self.tell(events.Inspected(node, command.attempt, command.round, found))

    def all(self, kind):
        plain = [each.command if isinstance(each, Send) else each for each in self.outputs]
        return [each for each in plain if isinstance(each, kind)]

    def wait(self, seconds):
        self.now += seconds
        self.tell(*(events.Observed(node, None, [], 0) for node in self.nodes), events.Tick())

    def killed_after(self, most):
        """The seconds until the attempt is killed, which is then concluded; or None."""
        kills = len(self.all(commands.Kill))
        for seconds in range(0, most + 1, self.tick):
            self.wait(min(seconds, self.tick))
            if len(self.all(commands.Kill)) > kills:
                self.clears()
                return seconds
        return None

    def stand(self, *positions, clues=(), moved=True):
        self.moves += moved
        self.activity += 1
        for node in self.nodes:
            groups = [(positions[rank], [rank]) for rank in ranks_of(node)]
            own = tuple(clue for clue in clues if clue.rank in ranks_of(node))
            self.tell(events.Observed(node, self.attempt, groups, self.moves, self.activity, own))

    def says(self, rank, message):
        self.tell(events.Relayed(rank // WORKERS, self.attempt, rank, message))

    def exits(self, rank, code, time=0.0, at=None, lines=(), by_us=False, **more):
        facts = (code, time, by_us, at or looping(5), list(lines), "log")
        self.tell(events.Exited(rank // WORKERS, self.attempt, rank, *facts, **more))

    def clears(self):
        attempt = self.attempt
        for node in self.nodes:
            self.tell(events.Cleared(node, attempt), ready(node))

    @property
    def incident(self):
        return self.all(entries.Incident)[-1]

    def warnings(self):
        return [each.text for each in self.all(entries.Notice) if each.warning]

    def blame(self):
        return [(each.kind, each.ranks) for each in self.all(entries.Incident)]
