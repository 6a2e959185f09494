"""Hangs in NCCL, from the flight recorder's dumps to the verdict. Each has a healthy twin."""

import functools
import itertools
import os
from datetime import timedelta

import pytest
from simulated_nccl import Job, in_torch

from elaunch.protocol import commands, entries
from elaunch.protocol.diagnostics import Usage

TORCHS_TIMEOUT = 600
LONG = 700  # seconds; past timeouts.step and torch's timeout


@pytest.fixture(params=["nccl", "nccl2"])
def start(request, monkeypatch):
    return functools.partial(Job, monkeypatch, request.param)


@pytest.fixture
def job(start):
    return start()


def ends_in_time(job, kind, culprits):
    assert job.killed_after(LONG) == TORCHS_TIMEOUT
    assert job.blame() == [(kind, culprits)]


def leave_out(groups, absent):
    return [group for group in groups if group.ranks[group.me] != absent]


@pytest.mark.parametrize("steps", [1, 12], ids=["in the first step", "later"])
def test_a_hang_ends_when_torch_would_have_ended_it(job, steps):
    world = job.new_group()
    job.train(world, steps)
    for group in leave_out(world, 2):
        group.collective().start()
    ends_in_time(job, "hang", [2])
    assert f"ranks 0-1, 3 are waiting for it in all_reduce #{steps + 1}" in job.incident.details[0]
    assert (world[0].timeout, job.warnings) == (timedelta(hours=1), [])


@pytest.mark.parametrize("steps", [1, 12])
def test_a_pause_in_which_nobody_waits_is_no_hang(job, steps):
    job.train(job.new_group(), steps)
    assert job.killed_after(2000) is None


@pytest.mark.parametrize(
    ("settings", "timeout", "seconds"),
    [({"first_step": 900}, None, 910), ({"collective": 2000}, None, 1810), ({}, 2000, 2010)],
)
def test_a_longer_wait_that_the_user_asked_for_wins(start, settings, timeout, seconds):
    job = start(**settings)
    world = job.new_group(timeout=timeout and timedelta(seconds=timeout))
    for rank in job.ranks:
        rank.page.note_group_timeout(timeout or 0)
    for group in leave_out(world, 2):
        group.collective().start()
    assert job.killed_after(2100) == seconds


@pytest.mark.parametrize(
    ("settings", "culprits_cpu", "seconds"),
    [({}, 10, TORCHS_TIMEOUT), ({"collective": 2000}, 0, 610), ({"collective": 2000}, 10, 2000)],
)
def test_only_the_culprits_work_counts_and_never_past_torchs_timeout(
    start, settings, culprits_cpu, seconds
):
    job = start(**settings)
    world = job.new_group()
    job.train(world)
    for group in leave_out(world, 2):
        group.collective().start()
    for rank in job.ranks:
        rank.usage = Usage(10, culprits_cpu if rank.rank == 2 else 10)  # those that wait spin
    assert (job.killed_after(2100), job.blame()) == (seconds, [("hang", [2])])


def test_a_desync_needs_no_deadline(job):
    world = job.new_group()
    job.train(world)
    for group in world:
        group.collective("broadcast" if group.me == 1 else "all_reduce").start()
    assert (job.killed_after(60), job.blame()) == (10, [("desync", [1])])


@pytest.mark.parametrize("name", ["TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"])
def test_with_the_recorder_turned_off_torchs_own_timeout_stays(start, name):
    job = start(variables={name: "0"})
    assert job.new_group()[0].timeout == timedelta(seconds=TORCHS_TIMEOUT)
    assert "flight recorder is set to 0" in job.warnings[0]
    assert job.killed_after(LONG) is None


def test_with_a_recorder_that_cannot_be_read_torchs_own_timeout_stays(job):
    for rank in job.ranks:
        rank.recorder.broken = True
    assert {group.timeout for group in job.new_group()} == {timedelta(seconds=TORCHS_TIMEOUT)}
    (warning,) = job.warnings
    assert "flight recorder" in warning


@pytest.mark.parametrize("rank_fault", ["broken recorder", "held GIL"])
def test_a_hang_ends_in_time_even_if_no_waiter_can_say_so(job, rank_fault):
    world = job.new_group()
    job.train(world)
    for group in leave_out(world, 2):
        group.collective().start()
    job.wait(0)
    for rank in job.ranks:
        rank.recorder.broken = rank_fault == "broken recorder"
        rank.holds_gil = rank_fault == "held GIL" and rank.rank != 2
    job.ranks[2].frame = type(job.ranks[2].frame)("load_batch", "/home/me/data.py", 3)
    ends_in_time(job, "hang", [2])
    assert len(job.warnings) == (rank_fault == "broken recorder")


def test_a_gil_that_is_held_for_part_of_a_pause_is_no_hang(job):
    job.train(job.new_group())
    for holds_gil, seconds in [(True, 100), (False, 400), (True, 500)]:
        job.ranks[0].holds_gil = holds_gil
        assert job.killed_after(seconds) is None


def pass_along(world):
    """One micro-batch through a pipeline of four stages."""
    for sender, receiver in itertools.pairwise(world):
        sender.p2p("send", receiver.me).finish()
        receiver.p2p("recv", sender.me).finish()


@pytest.mark.parametrize("more", ["collectives", "sends"])
def test_a_pipeline_whose_counter_goes_backwards_is_making_progress(start, more):
    job = start(step=20)
    world = job.new_group()
    works = [lambda: pass_along(world), lambda: [group.collective().finish() for group in world]]
    behind, ahead = works if more == "collectives" else works[::-1]
    for _ in range(500):
        ahead()
    job.wait(1)
    before = world[1].status["enqueued"]
    for _ in range(100):
        behind()
        job.wait(1)
    assert (world[1].status["enqueued"] < before) == (job.backend == "nccl")
    assert (job.all(commands.Kill), job.all(entries.HangSuspected)) == ([], [])


def test_a_stuck_stage_of_a_pipeline_is_named_and_an_idle_one_is_not(job):
    world = job.new_group()
    job.train(world)
    pass_along(world)
    world[2].p2p("recv", 1).start()
    world[3].p2p("recv", 2).start()
    ends_in_time(job, "hang", [1])
    assert "rank 2 is waiting for it in recv from rank 1" in job.incident.details


def test_a_chain_through_groups_with_their_own_ranks_is_followed_to_its_end(job):
    job.train(job.new_group())
    stages, replicas = job.new_group("1", (1, 3)), job.new_group("2", (0, 1))
    replicas[0].collective().start()
    stages[0].recv([], 1, 0).wait()
    ends_in_time(job, "hang", [3])
    assert job.incident.details[0] == "rank 1 is waiting for it in recv from rank 3"


def test_a_stage_that_hangs_after_posting_a_receive_is_not_waiting(job):
    world = job.new_group()
    job.train(world)
    posted = world[1].recv([], 0, 0)
    world[0].recv([], 1, 0).wait()
    ends_in_time(job, "hang", [1])
    assert not posted.is_completed()


def test_ranks_that_both_send_first_are_a_cycle(job):
    world = job.new_group()
    job.train(world)
    world[1].send([], 2, 0).wait()
    world[2].batch(send=1).start()
    ends_in_time(job, "hang", [1, 2])
    assert "waited for each other in send and batch_isend_irecv" in job.incident.summary


def test_a_first_receive_that_waits_for_a_connection_names_its_peer(job):
    world = job.new_group()
    job.train(world)
    world[3].while_connecting = lambda: ends_in_time(job, "hang", [2])
    world[3].recv([], 2, 0)
    assert job.incident.details[0] == "rank 3 is waiting for it in recv from rank 2"


def exchange(groups):
    return [group.batch(send=(group.me + 1) % 4, recv=(group.me - 1) % 4) for group in groups]


def test_finished_batches_of_sends_and_receives_are_no_waiting(job):
    world = job.new_group()
    job.train(world)
    for _ in range(3):
        for work in exchange(world):
            work.finish()
    assert job.killed_after(LONG) is None
    assert {rank.inspection().waits_in for rank in job.ranks} == {None}


def test_the_rank_that_never_joins_a_batch_is_named(job):
    world = job.new_group()
    job.train(world)
    for work in exchange(world):
        work.finish()
    for work in exchange(leave_out(world, 2)):
        work.start()
    ends_in_time(job, "hang", [2])
    assert "waiting for it in batch_isend_irecv" in job.incident.details[0]


def test_a_batch_is_no_desync_with_the_collective_whose_number_it_has(job):
    world = job.new_group()
    job.train(world)
    world[0].collective().finish()
    world[0].batch(recv=1).start()
    for group in world[1:]:
        group.collective().start()
    assert job.killed_after(100) is None


@pytest.mark.parametrize("block", ["block_in_creation", "block_in_connecting"])
@pytest.mark.parametrize("members", [(0, 1, 2, 3), (1, 2)])
def test_a_hang_while_nccl_sets_up_is_ended_and_blamed(job, block, members):
    job.new_group()
    for group in leave_out(job.new_group("1", members), 2):
        getattr(group, block)()
    ends_in_time(job, "hang", [2])


def test_a_hang_while_nccl_sets_up_a_pair_for_a_receive_is_ended_and_blamed(job):
    job.new_group()
    for rank in (0, 1, 3):
        job.ranks[rank].frame = in_torch("irecv")
    ends_in_time(job, "hang", [2])


@pytest.mark.parametrize("block", ["block_in_creation", "block_in_connecting", "irecv"])
def test_a_slow_set_up_after_a_long_pause_is_no_hang(job, block):
    world = job.new_group()
    assert job.killed_after(LONG) is None
    for rank, group in zip(job.ranks, world, strict=True):
        if block == "irecv":
            rank.frame = in_torch(block)
        else:
            getattr(group, block)()
    assert job.killed_after(500) is None


def test_an_unused_group_and_one_that_the_buffer_has_forgotten_are_no_waiting(job):
    world, _, once = job.new_group(), job.new_group("1"), job.new_group("2")
    job.train(once, 1)
    for _ in range(2001):
        world[0].collective().finish()
    assert job.killed_after(LONG) is None


def test_without_a_watchdog_an_entry_that_never_retires_is_no_waiting(monkeypatch):
    job = Job(monkeypatch, "nccl", variables={"TORCH_NCCL_BLOCKING_WAIT": "1"})
    for group in job.new_group():
        group.collective().entry["state"] = "completed"
    assert job.killed_after(LONG) is None


@pytest.mark.parametrize(
    ("variables", "culprits"), [({}, [3]), ({"NCCL_ENABLE_TIMING": "0"}, [])], ids=["", "no timing"]
)
def test_a_hung_gpu_is_named_although_its_rank_has_issued_the_collective(
    monkeypatch, variables, culprits
):
    job = Job(monkeypatch, "nccl", variables=variables)
    job.train(job.new_group())
    pairs, across = job.new_group("1", (2, 3)), job.new_group("2", (0, 1, 2))
    pairs[0].collective().start()
    pairs[1].collective()  # behind a kernel that never ends
    across[2].collective()
    for group in across[:2]:
        group.collective().start()
    assert job.killed_after(LONG) == TORCHS_TIMEOUT
    if culprits:
        assert job.blame() == [("hang", culprits)]
        assert "an earlier kernel has not finished" in job.incident.evidence
    else:
        assert "its GPU has not" not in job.incident.evidence


@pytest.mark.parametrize(("switch", "warned"), [("", True), ("0", False), ("1", False)])
def test_the_launch_says_that_the_new_back_end_cannot_name_a_hung_gpu(monkeypatch, switch, warned):
    job = Job(monkeypatch, "nccl2", variables={"TORCH_DIST_USE_NCCL2": switch})
    job.new_group()
    assert any("a hung GPU may name no culprit" in each for each in job.warnings) == warned


def test_a_slow_kernel_is_no_hang(job):
    world = job.new_group()
    job.train(world)
    works = [group.collective() for group in world]
    for work in works[:3]:
        work.start()
    assert job.killed_after(500) is None
    for work in works:
        work.finish()
    assert job.killed_after(LONG) is None


def test_replays_of_a_cuda_graph_are_progress_until_they_stop(start):
    job = start(step=20)
    job.new_group()
    graphs = [rank.torch.cuda.CUDAGraph() for rank in job.ranks]
    for _ in range(100):
        for graph in graphs:
            graph.replay()
        job.wait(1)
    assert job.all(commands.Kill) == []
    assert job.killed_after(60) == 30


def test_a_capture_is_not_disturbed_and_what_it_records_is_no_waiting(job):
    world, rank = job.new_group(), job.ranks[0]
    job.train(world)
    graph = rank.torch.cuda.CUDAGraph()
    graph.capture_begin()
    world[0].capture_p2p("send", 1)
    assert job.killed_after(30) is None
    assert (rank.recorder.full_dumps == 0) == (job.backend == "nccl"), "they query CUDA events"
    graph.capture_end()
    assert job.killed_after(LONG) is None
    assert rank.recorder.full_dumps


OLD, NEW, TIMING = (
    "TORCH_NCCL_TRACE_BUFFER_SIZE",
    "TORCH_FR_BUFFER_SIZE",
    "TORCH_NCCL_ENABLE_TIMING",
)


@pytest.mark.parametrize(
    ("version", "given", "added"),
    [
        ("2.6.0", {}, {OLD: "2000", TIMING: "1"}),
        ("2.7.1", {NEW: "50"}, {OLD: "50", TIMING: "1"}),
        ("2.8.0", {TIMING: "0"}, {NEW: "2000"}),
        ("2.10.0", {}, {NEW: "2000", TIMING: "1"}),
        ("2.10.0", {OLD: "0"}, {TIMING: "1"}),
        ("2.11.0", {}, {TIMING: "1"}),
        ("2.14.0", {"TORCH_DIST_USE_NCCL2": "1"}, {}),
        ("2.15.0", {}, {}),
        ("2.16.0", {"TORCH_DIST_USE_NCCL2": "0"}, {TIMING: "1"}),
    ],
)
def test_the_recorder_is_turned_on_unless_the_user_has_chosen(monkeypatch, version, given, added):
    Job(monkeypatch, "nccl", version, given).new_group()
    assert os.environ == given | added
