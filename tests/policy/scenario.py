"""The real policy on a clock that the test moves, with nodes that say what the test says."""

from elaunch.config import cause_files, parsing, settings
from elaunch.policy.outbox import Send
from elaunch.policy.run import Policy
from elaunch.policy.settings import PolicySettings
from elaunch.protocol import commands, entries, events
from elaunch.protocol.diagnostics import RankInspection
from elaunch.protocol.events import RankStatus, Stage
from elaunch.protocol.plan import LogConfig, NodeConfig, RestartConfig, SnapshotConfig, WorkerConfig

PEER = "RuntimeError: [pair.cc:547] Connection closed by peer [127.0.0.1]:4242"
WORKERS = 2
LOGS = LogConfig(causes=cause_files.load(None))


def rules(nodes=1, max_restarts=None, every="auto", max_skips=None, **timeouts):
    given = settings.Settings(timeouts=settings.TimeoutSettings(**timeouts))
    given.checkpoint.every = every
    on_repeat = "stop" if max_skips is None else "skip"
    return PolicySettings(
        RestartConfig(max_restarts, 3600, on_repeat, max_skips or 0),
        parsing.timeouts(given),
        parsing.checkpoint(given, "url"),
        SnapshotConfig(),
        LOGS,
        WorkerConfig(WORKERS),
        ("elaunch", "train.py"),
        nodes=NodeConfig((nodes,), silence=600 if nodes == 1 else 30),
    )


def ready(node):
    return events.NodeReady(node, f"host{node}", "10.0.0.1", (1, 2))


def looping(step, **more):
    return RankStatus(Stage.LOOP, step, uses_api=True, stepping=step > 0, **more)


def ranks_of(node):
    return range(node * WORKERS, (node + 1) * WORKERS)


class Scenario:
    tick = 1  # seconds

    def __init__(self, nodes=1, **settings):
        self.policy, self.nodes = Policy(rules(nodes, **settings)), range(nodes)
        self.now, self.moves, self.outputs = 0.0, 0, []
        self.activity, self.inspections = 0, {}  # what an inspection finds, by rank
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
        found = [self.inspections.get(rank, RankInspection(rank)) for rank in ranks_of(node)]
        self.tell(events.InspectionReport(node, command.attempt, command.round, found))

    def all(self, kind):
        plain = [each.command if isinstance(each, Send) else each for each in self.outputs]
        return [each for each in plain if isinstance(each, kind)]

    def wait(self, seconds):
        self.now += seconds
        self.tell(*(events.Heartbeat(node, None, [], 0) for node in self.nodes), events.Tick())

    def killed_after(self, most):
        """The seconds until the attempt is killed, which is then concluded; or None."""
        kills = len(self.all(commands.Kill))
        for seconds in range(0, most + 1, self.tick):
            self.wait(min(seconds, self.tick))
            if len(self.all(commands.Kill)) > kills:
                self.clears()
                return seconds
        return None

    def stand(self, *positions, log_matches=(), moved=True):
        self.moves += moved
        self.activity += 1
        for node in self.nodes:
            groups = [(positions[rank], [rank]) for rank in ranks_of(node)]
            own = tuple(log_match for log_match in log_matches if log_match.rank in ranks_of(node))
            self.tell(events.Heartbeat(node, self.attempt, groups, self.moves, self.activity, own))

    def says(self, rank, message):
        self.tell(events.RankReport(rank // WORKERS, self.attempt, rank, message))

    def exits(self, rank, code, time=0.0, at=None, lines=(), by_us=False, **more):
        facts = (code, time, by_us, at or looping(5), list(lines), "log")
        self.tell(events.WorkerExited(rank // WORKERS, self.attempt, rank, *facts, **more))

    def clears(self):
        attempt = self.attempt
        for node in self.nodes:
            self.tell(events.WorkersStopped(node, attempt), ready(node))

    @property
    def incident(self):
        return self.all(entries.Incident)[-1]

    def warnings(self):
        return [each.text for each in self.all(entries.Notice) if each.warning]

    def blame(self):
        return [(each.kind, each.ranks) for each in self.all(entries.Incident)]
