"""When a standby is prepared, promoted and discarded, and what the nodes have room for."""

import dataclasses
from types import SimpleNamespace

import msgspec
import pytest
from scenario import Scenario, looping, ready, rules

from elaunch.agent.standby_monitor import NodeResources
from elaunch.policy.run import Policy
from elaunch.protocol import commands, entries, events
from elaunch.protocol.plan import StandbyLimits

EVERYTHING, NO_DEVICE = StandbyLimits(), StandbyLimits(uses_devices=False)


class StandbyScenario(Scenario):
    def __init__(self):
        super().__init__(nodes=2)
        given = rules(2)
        restart = msgspec.structs.replace(given.restart, standby=True)
        self.policy, self.outputs = Policy(dataclasses.replace(given, restart=restart)), []
        self.tell(*(msgspec.structs.replace(ready(n), standby_ports=(3, 4)) for n in self.nodes))

    def trains(self):
        times = entries.AttemptTimes(6, 1, 1, 0, 5, 5, set_up=5)
        for node in self.nodes:
            groups = [(looping(5), [2 * node, 2 * node + 1])]
            self.tell(events.Heartbeat(node, self.attempt, groups, 1, attempt_times=times))
        self.wait(1)

    def prepares(self, *limits):
        self.trains()
        for node, each in enumerate(limits or [EVERYTHING] * 2):
            self.tell(events.StandbyRoom(node, self.attempt + 1, each))

    def reports(self, *states):
        for node, state in enumerate(states):
            self.tell(events.StandbyReport(node, self.attempt + 1, state))

    def drops(self, cause):
        self.tell(events.StandbyDropped(1, self.attempt + 1, cause, "of a reason"))

    def crashes(self):
        self.exits(1, -9)
        self.clears()
        return self.all(commands.Start)[-1]


def test_it_is_prepared_after_a_step_with_its_own_ports_and_what_fits_everywhere():
    job = StandbyScenario()
    job.wait(5)
    assert not job.all(commands.CheckStandbyRoom)
    job.prepares(StandbyLimits(warms_up=False), StandbyLimits(frees_state=False))
    first, second = job.all(commands.PrepareStandby)
    assert first.limits == second.limits == StandbyLimits(True, False, False)
    start = second.start
    assert (start.attempt, start.restarts, start.node_rank, start.ports) == (1, 1, 1, (3, 4))
    assert start.max_restarts == 10


@pytest.mark.parametrize(("states", "promotes"), [(["ready"] * 2, True), (["ready"], False)])
def test_it_is_promoted_only_if_ready_everywhere_and_after_the_kill(states, promotes):
    job = StandbyScenario()
    job.prepares()
    job.reports(*states)
    job.exits(1, -9)
    job.tell(events.WorkersStopped(0, 0), ready(0))
    assert job.attempt == 0
    job.tell(events.WorkersStopped(1, 0), ready(1))
    start = job.all(commands.Start)[-1]
    assert (start.attempt, start.promotes, start.retry_plan.step) == (1, promotes, 5)
    assert start.ports == ((3, 4) if promotes else (1, 2))
    assert bool(job.all(commands.DiscardStandby)) != promotes


def test_a_lost_node_discards_it():
    job = StandbyScenario()
    job.prepares()
    job.reports("ready", "ready")
    job.tell(events.NodeLost(1, "gone"), events.WorkersStopped(0, 0), ready(0), ready(2))
    assert len(job.all(commands.DiscardStandby)) == 1
    assert (job.attempt, job.all(commands.Start)[-1].promotes) == (1, False)


@pytest.mark.parametrize(("cause", "tries"), [("stale", 2), ("failed", 2), ("refused", 1)])
def test_another_follows_a_drop_once_every_node_has_ended_the_last(cause, tries):
    job = StandbyScenario()
    job.prepares()
    job.drops(cause)
    job.tell(events.StandbyStopped(1))
    for _ in range(4):
        job.wait(10)
    assert len(job.all(commands.CheckStandbyRoom)) == 2
    job.tell(events.StandbyStopped(0))
    job.wait(1)
    assert len(job.all(commands.CheckStandbyRoom)) == 2 * tries
    assert (job.attempt, job.blame(), bool(job.warnings())) == (0, [], cause != "stale")


def test_it_hangs_only_when_no_node_works_on_it():
    job = StandbyScenario()
    job.prepares()
    job.reports("idle", "working")
    for _ in range(10):
        job.wait(10)
    job.reports("idle", "idle")
    job.wait(19)
    assert not job.all(commands.DiscardStandby)
    job.wait(2)
    assert job.warnings() == [
        "no standby is waiting: its set-up hung for 20 s; "
        "see its stacks in logs/standby in the run folder"
    ]


def test_a_refusal_after_the_promotion_costs_no_restart():
    job = StandbyScenario()
    job.prepares()
    job.reports("ready", "ready")
    assert job.crashes().promotes
    job.says(2, events.StandbyRefusal("it was lost", is_stale=True))
    job.exits(0, 1)
    job.clears()
    assert (job.attempt, job.all(commands.Start)[-1].promotes) == (2, False)
    assert (len(job.blame()), job.all(entries.Restarting)[-1].failures) == (1, 1)


def test_after_a_shortage_on_a_device_standbys_stay_off_the_devices():
    job = StandbyScenario()
    job.prepares()
    job.drops("device")
    job.tell(*map(events.StandbyStopped, job.nodes))
    job.wait(2)
    assert job.all(commands.CheckStandbyRoom)[-1].limits == NO_DEVICE


@pytest.mark.parametrize(
    ("used", "set_up", "expected"),
    [
        ([30, 30], 20, EVERYTHING),
        ([30, 50], 20, StandbyLimits(warms_up=False)),
        ([30, 60], 20, StandbyLimits(False, False)),
        ([], 20, NO_DEVICE),  # Their memory is not known.
        ([79], 0, EVERYTHING),  # The job does not use them.
    ],
)
def test_a_standby_leaves_a_tenth_of_every_device_free(used, set_up, expected):
    devices = SimpleNamespace(memory=lambda: [(each, 80) for each in used])
    assert NodeResources(None, devices, None).limits(set_up, EVERYTHING) == expected
