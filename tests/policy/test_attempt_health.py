"""Repeats, leaks, stragglers and non-finite metrics."""

import math
import random

import pytest
from scenario import Scenario, looping

from elaunch.protocol import commands, entries, events
from elaunch.protocol.diagnostics import MemoryGrowth
from elaunch.protocol.events import Action, RankStatus, Stage
from elaunch.protocol.plan import RetryPlan

MIB, LIMIT = 1 << 20, 8 << 30


def fail(scenario, at, text="IndexError: row 5"):
    scenario.says(1, events.ExceptionReport(0.0, text, ""))
    scenario.exits(1, 1, at=at)
    scenario.clears()
    scenario.wait(5)


def test_a_repeat_stops_the_run_with_the_rows_and_a_replay():
    scenario = Scenario(max_restarts=50)
    fail(scenario, looping(17))
    fail(scenario, looping(17), "IndexError: row 6")
    assert scenario.all(commands.Start)[-1].retry_plan == RetryPlan(step=17, save_first=True)
    scenario.says(1, events.BatchRows(17, 100, [4, 8]))
    fail(scenario, looping(17))
    assert scenario.incident.rows == "rank 1 had rows 4, 8 (of 100)"
    assert scenario.incident.replay == "elaunch run.replay=17 train.py"
    assert "step 17, 3 times" in scenario.all(entries.Ended)[0].reason


@pytest.mark.parametrize(
    ("failures", "stops"),
    [
        ([(looping(17), "A"), (looping(18), "A"), (looping(17), "A")] * 2, False),
        ([(looping(17), "A"), (looping(17), "B")] * 3, False),
        ([(RankStatus(Stage.JOINED), "A")] * 6, False),
        ([(RankStatus(), "A")] * 3, True),
    ],
)
def test_what_counts_as_a_repeat(failures, stops):
    scenario = Scenario(max_restarts=50)
    for at, text in failures:
        fail(scenario, at, text)
    assert bool(scenario.all(entries.Ended)) == stops


def test_skips_spend_no_restarts_and_have_a_limit_that_outlasts_a_launch():
    scenario = Scenario(max_restarts=2, max_skips=3)
    scenario.says(0, events.Restored(4, "url", frozenset({2})))
    for step in [5] * 3 + [9] * 3 + [12] * 3:
        fail(scenario, looping(step))
    assert scenario.all(entries.StepSkipped) == [entries.StepSkipped(5), entries.StepSkipped(9)]
    assert scenario.all(commands.Start)[-1].retry_plan.skip == {2, 5, 9}
    assert "restart.max_skips=3" in scenario.all(entries.Ended)[0].reason


def test_a_non_finite_step_is_narrowed_down_by_the_next_attempts():
    scenario = Scenario(max_restarts=50)
    for low, high in [(0, 99), (15, 19), (17, 17), (17, 17)]:
        scenario.says(0, events.NonFiniteState("NaN", [], high, (low, high), (high,)))
        scenario.clears()
        scenario.wait(5)
    assert [start.retry_plan.check for start in scenario.all(commands.Start)] == [
        (),
        (99,),
        (19,),
        (17,),
    ]
    assert "step 17" in scenario.all(entries.Ended)[0].reason


@pytest.mark.parametrize("in_save", [False, True])
def test_a_step_that_may_be_innocent_is_not_skipped(in_save):
    scenario = Scenario(max_restarts=50, max_skips=5)
    for _ in range(3):
        if in_save:
            scenario.exits(0, -9, at=looping(10, phase=events.SAVING))
        else:
            scenario.says(0, events.NonFiniteState("NaN", [], 10, (6, 10)))
        scenario.clears()
        scenario.wait(5)
    assert (scenario.all(entries.StepSkipped), scenario.incident.replay) == ([], None)
    assert "3 times in a row" in scenario.all(entries.Ended)[0].reason


def test_a_step_is_skipped_only_once():
    scenario = Scenario(max_restarts=50, max_skips=5)
    for _ in range(6):
        fail(scenario, looping(17))
    assert (len(scenario.all(entries.StepSkipped)), len(scenario.all(entries.Ended))) == (1, 1)


def weigh(scenario, usage, at=lambda second: looping(1 + second), seconds=3000):
    """Returns the memory in use when the ranks were asked to pause, if they were.

    In a second for which `at` gives no position, the ranks show no sign of progress.
    """
    if at(0).uses_api:
        scenario.says(0, events.MetricsReport(1, None, {}))
    for second in range(seconds):
        scenario.now += 1
        if position := at(second):
            scenario.stand(position, position)
        used = round(usage(second))
        scenario.tell(
            events.MemoryReport(0, 0, used, LIMIT - used, [MemoryGrowth(1, "rank 1", "eval", used)])
        )
        if scenario.all(commands.Hold):
            return used
    return None


@pytest.mark.parametrize("seed", range(20))
def test_any_steady_leak_is_paused_for_before_the_limit_and_not_long_before(seed):
    chance = random.Random(seed)
    rate, stair = chance.uniform(3, 200) * MIB, chance.choice([1, 1, 3])
    noise, spike = chance.choice([0, 20]) * MIB, chance.choice([0, 1024]) * MIB

    def usage(second):
        peak = spike * (second % 10 == 3)
        return 1024 * MIB + rate * (second // stair * stair) + chance.uniform(0, noise) + peak

    scenario = Scenario(max_restarts=0)
    assert 0.6 * LIMIT < weigh(scenario, usage) < LIMIT
    assert "rank 1 grew by" in scenario.warnings()[0]


@pytest.mark.parametrize(
    "usage",
    [
        lambda second: 0.97 * LIMIT,
        lambda second: LIMIT * (0.2 if second < 500 else 0.97),
        lambda second: LIMIT * (0.5 + 0.47 * (second % 5) / 4),
        lambda second: LIMIT * (0.9 + 0.01 * math.sin(second)),
        lambda second: LIMIT * (0.2 if second < 9 else 0.965) + 4096 * second,
        lambda second: LIMIT * (0.96 if second == 90 else 0.5) + 4096 * second,
    ],
    ids=["full", "one jump", "saw-tooth", "wobble", "a jump and a drift", "a spike and a drift"],
)
def test_memory_that_does_not_keep_growing_is_no_leak(usage):
    scenario = Scenario()
    assert (weigh(scenario, usage), scenario.warnings()) == (None, [])


@pytest.mark.parametrize(
    "meanwhile", [None, looping(3, compiling=True)], ids=["one long step", "a compile"]
)
def test_a_rise_within_one_step_is_no_leak_however_steady(meanwhile):
    def usage(second):
        return LIMIT * (0.2 + 0.7 * min(max(second - 2, 0), 30) / 30) + 4096 * second

    def at(second):
        return meanwhile if 2 < second < 32 else looping(1 + second)

    scenario = Scenario()
    assert (weigh(scenario, usage, at, seconds=600), scenario.warnings()) == (None, [])


@pytest.mark.parametrize(
    "at",
    [
        lambda second: None if second % 10 else looping(1 + second),
        lambda second: looping(1 + second, compiling=True),
        lambda second: looping(1, phase="eval"),
    ],
    ids=["slow steps", "a compile in every step", "one long phase"],
)
def test_a_leak_is_seen_however_the_work_goes_on(at):
    assert 0.6 * LIMIT < weigh(Scenario(), lambda second: second * 50 * MIB, at) < LIMIT


@pytest.mark.parametrize(("stored", "ended"), [(True, []), (False, ["failed"])])
def test_a_planned_restart_is_free_if_it_stored_its_step(stored, ended):
    scenario = Scenario(max_restarts=0)
    weigh(scenario, lambda second: second * 50 * MIB)
    scenario.tell(events.HoldReport(0, 0, 0, 8))
    assert scenario.all(commands.StepOrder) == [
        commands.StepOrder(0, 9, frozenset({Action.PAUSE}), period=1)
    ]
    scenario.says(0, events.Saved(9, 0.1, 1 if stored else None))
    for rank in (0, 1):
        scenario.exits(rank, 0, at=RankStatus(Stage.PAUSED, 9, True))
    scenario.clears()
    assert scenario.blame() == [("leak", [1])]
    assert [each.state for each in scenario.all(entries.Ended)] == ended


def test_an_unchanged_script_that_leaks_is_only_warned():
    scenario, at = Scenario(), RankStatus(Stage.JOINED, stepping=True)
    assert weigh(scenario, lambda second: second * 50 * MIB, lambda _: at, seconds=160) is None
    assert "cannot be restarted" in scenario.warnings()[0]


def test_a_straggler_is_named_once_and_only_if_it_stays_one():
    scenario = Scenario(nodes=2)
    for slow in (0, 2, 3, 3, 3):
        for node in (0, 1):
            shares = {rank: 0.1 if rank == slow else 0.6 for rank in (2 * node, 2 * node + 1)}
            scenario.tell(events.WaitReport(node, 0, shares))
    (warning,) = scenario.warnings()
    assert "rank 3 on host1 kept the others waiting" in warning


@pytest.mark.parametrize(
    ("values", "checks"), [([1, math.inf], 1), ([math.inf] * 2, 0), ([math.nan], 1)]
)
def test_a_metric_that_turns_non_finite_asks_for_a_check(values, checks):
    scenario = Scenario()
    for value in values:
        scenario.says(0, events.MetricsReport(1, None, {"loss": value}))
    assert len(scenario.all(commands.Hold)) == checks
