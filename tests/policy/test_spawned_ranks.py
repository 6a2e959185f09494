"""Two nodes of two workers, whose first workers each start three ranks of a world of six."""

from scenario import PEER, Scenario

from elaunch.protocol import commands, entries, events
from elaunch.protocol.diagnostics import Collective, RankInspection
from elaunch.protocol.events import RankStatus, Stage

TRAINING = RankStatus(Stage.JOINED, active=True, stepping=True)
ALL_REDUCE = Collective("all_reduce", "gloo:0", 7)
IDS = (-1, -2, -3)


class Spawning(Scenario):
    def __init__(self, **settings):
        super().__init__(nodes=2, **settings)
        self.found = {0: [], 1: []}
        for node in self.nodes:
            self.tell(events.WorkersStarted(node, 0, {2 * node: 10, 2 * node + 1: 11}))

    def inspect(self, node, command):
        self.tell(events.InspectionReport(node, 0, command.round, self.found[node]))

    def spawns(self, node, ids=IDS, round=1, first=None, at=TRAINING):
        ranks = {it: rank for rank, it in enumerate(ids, 3 * node if first is None else first)}
        self.tell(events.RanksSpawned(node, 0, round, 6, ranks, dict.fromkeys(ranks.values(), 9)))
        self.beats(node, ids, at)

    def beats(self, node, ids, at=TRAINING):
        self.moves += 1
        groups = [(RankStatus(), [2 * node, 2 * node + 1]), (at, list(ids))]
        self.tell(events.Heartbeat(node, 0, groups, self.moves, has_spawned=True))

    def raises(self, node, process, summary, time):
        self.tell(events.RankReport(node, 0, process, events.ExceptionReport(time, summary, "")))

    def ends(self, node, process, code=0, time=9.0):
        self.tell(events.WorkerExited(node, 0, process, code, time, False, TRAINING, [], "log"))

    def conclusion(self):
        assert self.all(commands.Kill)
        self.clears()
        return self.blame()


def training(**settings):
    scenario = Spawning(**settings)
    scenario.spawns(0)
    scenario.spawns(1)
    return scenario


def test_a_hang_is_blamed_on_the_rank_and_its_node():
    scenario = training(step="20s")
    for node in scenario.nodes:
        waiting = IDS if node == 0 else (-1, -3)
        scenario.found[node] = [RankInspection(it, waits_in=ALL_REDUCE) for it in waiting]
    assert scenario.killed_after(30)
    assert scenario.blame() == [("hang", [4])]
    assert "rank 4 on host1" in scenario.incident.summary


def test_the_culprit_is_blamed_although_its_victims_parent_fails_first():
    scenario = training()
    scenario.raises(0, -1, PEER, time=2)
    scenario.raises(0, 0, "ProcessRaisedException", time=3)
    scenario.ends(0, 0, code=1)
    assert not scenario.all(commands.Kill)
    scenario.raises(1, -3, "ValueError: bad", time=1)
    scenario.ends(1, -3, code=1)
    assert scenario.conclusion() == [("crash", [5])]


def test_a_parent_that_fails_first_is_blamed_as_the_worker():
    scenario = training()
    scenario.ends(1, -1, code=-2, time=5)
    scenario.ends(1, 2, code=-9, time=4)
    assert scenario.conclusion() == [("crash", [2])]
    assert "SIGKILL" in scenario.incident.summary


def test_a_failure_that_the_parent_ignores_is_a_warning():
    scenario = training()
    scenario.raises(1, -2, "ValueError: bad", time=1)
    for node in scenario.nodes:
        for process in IDS:
            scenario.ends(node, process, code=1)
    assert scenario.killed_after(100) is None
    for worker in range(4):
        scenario.ends(worker // 2, worker)
    assert scenario.conclusion() == []
    assert scenario.all(entries.Ended)[0].state == "finished"
    assert "rank 4 on host1 raised ValueError: bad, but" in scenario.warnings()[0]


def test_ranks_that_wait_for_a_dead_one_end_the_attempt_while_their_parent_waits():
    scenario = training()
    scenario.found[0] = [RankInspection(it, waits_in=ALL_REDUCE) for it in IDS]
    scenario.ends(1, -2, code=-11)
    assert scenario.killed_after(15)
    assert scenario.blame() == [("crash", [4])]


def test_a_node_that_is_late_for_the_next_round_is_not_taken_to_have_left_it():
    scenario = training(rendezvous="60s")
    for process in IDS:
        scenario.ends(1, process)
    scenario.spawns(1, ids=(-4, -5, -6), round=2, at=RankStatus(Stage.RENDEZVOUS))
    for process in IDS:
        scenario.ends(0, process)
    scenario.beats(0, ())
    assert scenario.killed_after(40) is None
    scenario.spawns(0, ids=(-4, -5, -6), round=2)
    scenario.beats(1, (-4, -5, -6))
    assert scenario.killed_after(100) is None


def test_a_group_on_each_node_is_watched_on_only_one():
    scenario = Spawning()
    scenario.spawns(0)
    scenario.spawns(1, first=0)
    assert "only those on host0 are watched" in scenario.warnings()[0]
