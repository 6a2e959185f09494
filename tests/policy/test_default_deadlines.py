"""What work, debuggers, idleness, deadlocks and blocked exits do to the deadlines."""

import pytest
from msgspec.structs import replace
from scenario import Scenario, looping

from elaunch.protocol import commands, entries, events
from elaunch.protocol.diagnostics import (
    Collective,
    Frame,
    LogMatch,
    ProcessStacks,
    RankInspection,
    ThreadStack,
    Usage,
)
from elaunch.protocol.events import RankStatus, Stage

RUNNING = RankStatus(Stage.JOINED, active=True, stepping=True)
EXITING = replace(RUNNING, exiting=True)
REDUCE = Collective("all_reduce", "gloo:0", 7)
GLOO, NCCL = replace(REDUCE, timeout=1800), replace(REDUCE, timeout=600)
IDLE, POLLING, SPINNING = Usage(10, 0, 0), Usage(10, 0, 200), Usage(10, 10, 0)
WRITING, UPLOADING = Usage(10, 0, 10_000), Usage(10, 0, 10**8)
PYTHON = "/usr/lib/python3.11"
OWN = Frame("load_batch", "/home/me/train.py", 9)
LOADER = Frame("_try_get_data", f"{PYTHON}/site-packages/torch/utils/data/dataloader.py", 1)
LOCK = Frame("wait", f"{PYTHON}/threading.py", 327)


def rank_in(*frames, usage=IDLE, waits_in=None, state="", blocked=False, threads=(), children=()):
    main = ThreadStack("MainThread", frames or (OWN,), blocked)
    family = [ProcessStacks(1, "python", state, (main, *threads))]
    family += [ProcessStacks(2, "python", "", (ThreadStack("", (top,)),)) for top in children]
    return RankInspection(0, tuple(family), waits_in=waits_in, usage=usage)


def waiter(wait=REDUCE):
    return rank_in(waits_in=wait, usage=SPINNING)  # as it does with NCCL


def show(scenario, *inspections):
    scenario.inspections = {n: replace(each, rank=n) for n, each in enumerate(inspections)}


def stalled(*inspections, at=RUNNING, **settings):
    scenario = Scenario(**{"every": 5000} | settings)
    scenario.stand(*(at if isinstance(at, list) else [at] * 2))
    show(scenario, *inspections)
    return scenario


def warnings(scenario):
    return [each.incident for each in scenario.all(entries.HangSuspected)]


@pytest.mark.parametrize(
    ("wait", "usage", "settings", "seconds"),
    [
        (GLOO, IDLE, {}, 601),
        (GLOO, POLLING, {}, 601),
        (GLOO, SPINNING, {}, 1800),
        (GLOO, UPLOADING, {}, 1800),
        (NCCL, SPINNING, {}, 601),
        (NCCL, SPINNING, {"collective": 3000}, 3000),
        (REDUCE, SPINNING, {}, 1800),  # as in JAX
        (REDUCE, UPLOADING, {}, 3600),
        (GLOO, UPLOADING, {"step": 30}, 31),
    ],
)
@pytest.mark.parametrize("at", [RUNNING, looping(5)], ids=["unchanged", "api"])
def test_work_extends_a_default_deadline_up_to_the_frameworks(at, wait, usage, settings, seconds):
    scenario = stalled(waiter(wait), rank_in(usage=usage), at=at, **settings)
    assert scenario.killed_after(4000) == seconds
    assert scenario.blame() == [("hang", [1])]
    is_busy = any("rank 1 is busy" in line for line in scenario.incident.details)
    assert is_busy == (usage not in (IDLE, POLLING))


@pytest.mark.parametrize(("usage", "seconds"), [(IDLE, 120), (SPINNING, 601)])
def test_work_postpones_xlas_warning_only_until_the_steps_deadline(usage, seconds):
    scenario = stalled(rank_in(), rank_in(usage=usage))
    scenario.stand(RUNNING, RUNNING, log_matches=[LogMatch(1, "xla-rendezvous", "stuck", 0.0)])
    assert (scenario.killed_after(4000), scenario.blame()) == (seconds, [("rendezvous", [1])])


def test_the_deadline_counts_from_the_last_work():
    scenario = stalled(waiter(GLOO), rank_in(usage=WRITING))
    assert scenario.killed_after(320) is None
    show(scenario, waiter(GLOO), rank_in())
    assert scenario.killed_after(2000) == 600


def test_a_job_in_which_no_rank_waits_may_move_data_for_as_long_as_it_likes():
    assert stalled(rank_in(usage=UPLOADING), rank_in(), at=looping(5)).killed_after(8000) is None
    assert stalled(rank_in(usage=SPINNING), rank_in(), at=looping(5)).killed_after(8000) == 1800


@pytest.mark.parametrize(
    ("usage", "lifted", "settings", "seconds"),
    [
        (IDLE, 1800, {}, 301),
        (SPINNING, 1800, {}, 1800),
        (SPINNING, 600, {}, 600),
        (SPINNING, 0, {}, 1800),
        (SPINNING, 1800, {"rendezvous": 30}, 31),
    ],
)
def test_a_rank_may_work_before_it_joins(usage, lifted, settings, seconds):
    at = [RankStatus(), RankStatus(Stage.RENDEZVOUS, lifted_rendezvous=lifted)]
    scenario = stalled(rank_in(usage=usage), rank_in(usage=SPINNING), at=at, **settings)
    assert (scenario.killed_after(4000), scenario.blame()) == (seconds, [("rendezvous", [0])])


def test_a_late_rank_whose_forward_calls_kept_inspections_away_is_measured_before_any_kill():
    at = [RankStatus(active=True), RankStatus(Stage.RENDEZVOUS)]
    scenario = stalled(rank_in(usage=SPINNING), rank_in(), at=at)
    for _ in range(400):
        scenario.wait(1)
        scenario.stand(*at, moved=False)
    assert scenario.all(commands.Inspect)
    assert not scenario.all(commands.Kill)


@pytest.mark.parametrize(
    "debugged",
    [
        rank_in(Frame("Pdb.interaction", f"{PYTHON}/pdb.py", 1), OWN),
        rank_in(Frame("_do_wait_suspend", "/x/debugpy/_vendored/pydevd/pydevd.py", 1), OWN),
        rank_in(Frame("wait_for_client", "/x/debugpy/server/api.py", 1), OWN),
        rank_in(state="stopped by a debugger"),
        rank_in(LOADER, children=[Frame("interaction", f"{PYTHON}/pdb.py", 1)]),
    ],
)
@pytest.mark.parametrize("at", [replace(RUNNING, lifted_timeout=600), looping(5)])
def test_no_default_deadline_ends_a_rank_in_a_debugger(at, debugged):
    scenario = stalled(waiter(NCCL), debugged, at=at)
    scenario.says(0, events.MetricsReport(5, None, {}))
    assert scenario.killed_after(3000) is None
    assert "rank 1 is in a debugger" in warnings(scenario)[0].details[-1]
    assert stalled(waiter(NCCL), debugged, at=at, step=30).killed_after(100) == 31


# The learned deadline


def train(scenario, steps, **status):
    for step in steps:
        scenario.wait(0.5)
        scenario.stand(*[looping(step, **status)] * 2)
        scenario.says(0, events.MetricsReport(step, None, {}))


def sleeping(culprit=None, **settings):
    scenario = Scenario(**{"every": 5000, "max_restarts": 0} | settings)
    train(scenario, range(1, 6))
    show(scenario, waiter(), culprit or rank_in())
    return scenario


def test_an_idle_rank_is_restarted_early_and_free_but_only_once_at_each_place():
    scenario = sleeping()
    for number in range(1, 5):
        show(scenario, waiter(), rank_in(replace(OWN, line=number)))
        assert scenario.killed_after(700) == 70
        assert scenario.all(entries.Restarting)[-1] == entries.Restarting(0, 0, 0.0, planned=True)
        train(scenario, [5 + number])
    assert "rank 1 on host0 hung in load_batch (train.py:4) for 1m" in scenario.incident.summary
    assert not scenario.all(commands.CheckHealth)
    assert scenario.killed_after(700) == 601
    assert "gave up after 1 failure" in scenario.all(entries.Ended)[0].reason


def test_another_early_restart_needs_a_later_step():
    scenario = sleeping()
    assert scenario.killed_after(700) == 70
    train(scenario, [5])
    show(scenario, waiter(), rank_in(replace(OWN, line=1)))
    assert scenario.killed_after(700) == 601


@pytest.mark.parametrize(
    ("status", "seconds"),
    [({}, 210), ({"phase": "eval", "timeout": 99}, 70), ({"compiling": True}, 70)],
)
def test_undeclared_pauses_of_earlier_attempts_lengthen_it(status, seconds):
    scenario = sleeping(max_restarts=1)
    train(scenario, [6], **status)
    assert scenario.killed_after(39) is None
    scenario.wait(0.5)
    train(scenario, [7, 8])
    scenario.exits(1, 1)
    scenario.clears()
    train(scenario, [9])
    assert scenario.killed_after(700) == seconds


@pytest.mark.parametrize(
    "culprit",
    [
        rank_in(usage=POLLING),
        rank_in(usage=Usage(10, 0.1, 0)),
        rank_in(usage=None),
        rank_in(state="in disk wait"),
        rank_in(Frame("block_until_ready", f"{PYTHON}/site-packages/jax/_src/api.py", 1), OWN),
        waiter(),
    ],
)
def test_any_sign_of_life_gets_the_full_deadline(culprit):
    assert sleeping(culprit).killed_after(700) == 601


@pytest.mark.parametrize(("place", "seconds"), [(None, 70), ("out/checkpoint-5", 601)])
def test_so_does_a_job_that_resumes_from_its_frameworks_checkpoint(place, seconds):
    scenario = sleeping()
    scenario.says(0, events.Saved(5, 1.0, 100, place))
    assert scenario.killed_after(700) == seconds


def test_so_does_a_stack_that_changes():
    scenario = sleeping()
    for line in range(100):
        show(scenario, waiter(), rank_in(replace(OWN, line=line)))
        assert scenario.killed_after(5) is None


@pytest.mark.parametrize(
    ("status", "settings", "seconds"),
    [
        ({"phase": "eval", "timeout": 400}, {}, 401),
        ({"phase": events.SAVING, "timeout": 400}, {}, 401),
        ({"compiling": True}, {}, None),
        ({}, {"step": 300}, 301),
        ({}, {"on_expiry": "warn"}, None),
    ],
)
def test_and_a_pause_that_has_a_deadline_of_its_own(status, settings, seconds):
    scenario = sleeping(**settings)
    train(scenario, [6], **status)
    assert scenario.killed_after(700) == seconds


def test_it_is_never_shorter_than_the_steps_that_a_restart_would_lose():
    scenario = sleeping()
    times = entries.AttemptTimes(1, 1, rest=200, saving=0, steps=5, step=5)
    scenario.tell(events.Heartbeat(0, 0, [(looping(5), [0, 1])], 99, 99, attempt_times=times))
    assert scenario.killed_after(700) == 260


# Deadlocks

WORKER = Frame("__getitem__", "/home/me/data.py", 4)


@pytest.mark.parametrize(
    ("each", "at", "seconds"),
    [
        (rank_in(LOADER, OWN, children=[WORKER]), RUNNING, 601),
        (rank_in(LOADER, OWN, children=[WORKER]), replace(RUNNING, stepping=False), 1801),
        (rank_in(LOCK, OWN, blocked=True, children=[WORKER]), RUNNING, 601),
        (rank_in(LOADER, OWN, usage=SPINNING), RUNNING, None),
        (rank_in(LOCK, OWN, blocked=True), RankStatus(Stage.AFTER_LOOP, 9, True), None),
        (rank_in(blocked=True), RUNNING, None),  # in JAX's block_until_ready
        (rank_in(), RUNNING, None),  # a sleep, which torchrun would sit out
    ],
)
def test_a_deadlock_in_every_rank_needs_no_rank_that_waits(each, at, seconds):
    scenario = stalled(each, each, at=at)
    assert scenario.killed_after(4000) == seconds
    if seconds:
        for incident in (warnings(scenario)[0], scenario.incident):
            assert "2 child workers are in __getitem__ (data.py:4)" in incident.details


@pytest.mark.parametrize(("holds_gil", "seconds"), [(True, 601), (False, None)])
def test_so_does_the_last_rank_if_it_waits_for_a_lock_with_the_gil(holds_gil, seconds):
    last = replace(rank_in(blocked=True), unresponsive=holds_gil, optimizer_steps=9)
    scenario = stalled(last)
    scenario.exits(1, 0, at=RUNNING)
    assert scenario.killed_after(4000) == seconds


# Blocked exits


def blocked_by(blocked=False, usage=IDLE):
    thread = ThreadStack("feeder", (LOCK, Frame("prefetch", "/home/me/train.py", 3)), blocked)
    return rank_in(LOCK, blocked=True, threads=[thread], usage=usage)


def interrupted_after(scenario, most):
    for seconds in range(1, most + 1):
        scenario.wait(1)
        if scenario.all(commands.InterruptExit):
            return seconds
    return None


@pytest.mark.parametrize(
    ("each", "at", "settings", "seconds"),
    [
        (blocked_by(), EXITING, {}, 600),
        (blocked_by(blocked=True), EXITING, {}, 60),
        (blocked_by(), EXITING, {"step": 30}, 30),
        (blocked_by(), RankStatus(Stage.AFTER_LOOP, 9, True, exiting=True), {}, 600),
        (blocked_by(), RankStatus(exiting=True), {}, None),
        (blocked_by(blocked=True), RankStatus(exiting=True), {}, 60),
        (blocked_by(usage=UPLOADING), EXITING, {"step": 30}, None),
        (blocked_by(usage=WRITING), EXITING, {"step": 30}, 3600),
        (blocked_by(usage=SPINNING), EXITING, {}, 3600),
        (blocked_by(usage=SPINNING), EXITING, {"step": 30}, 30),
        (blocked_by(blocked=True), EXITING, {"on_expiry": "warn"}, None),
    ],
)
def test_when_a_blocked_exit_is_interrupted(each, at, settings, seconds):
    scenario = stalled(each, each, at=at, **settings)
    assert interrupted_after(scenario, 4000) == seconds
    assert (
        warnings(scenario)[0].details[0] == "ranks 0-1: thread feeder is in prefetch (train.py:3)"
    )
    assert not scenario.all(commands.Kill)


def test_a_rank_that_ignores_the_interruptions_is_killed_and_keeps_its_success():
    scenario = stalled(rank_in(), blocked_by(blocked=True), at=EXITING, max_restarts=3)
    scenario.exits(0, 0, at=EXITING)
    assert scenario.killed_after(700) == 80
    assert [each.force for each in scenario.all(commands.InterruptExit)] == [False] * 3 + [True]
    assert (scenario.all(entries.Ended)[0].state, scenario.blame()) == ("finished", [])


def test_a_thread_that_waits_in_a_collective_after_the_main_one_has_ended_is_a_hang():
    scenario = stalled(waiter(), blocked_by(), at=EXITING)
    assert (scenario.killed_after(700), scenario.blame()) == (601, [("hang", [1])])
