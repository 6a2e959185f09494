"""Who waits for whom: chains, cycles, desyncs, and exceptions that are still unwinding."""

import time

import msgspec
import pytest
from msgspec.structs import replace
from scenario import PEER, Scenario
from test_hang_detection import REDUCE, found, stalled

from elaunch.policy.diagnosis import wait_graph, wait_text
from elaunch.protocol import events
from elaunch.protocol.diagnostics import (
    ActiveException,
    CallFit,
    Collective,
    Expectation,
    LogMatch,
    ProgramCall,
    members_of,
)

BARRIER = Collective("barrier", "gloo:0", 7)
BAD_RECORD = ActiveException("ValueError: a bad record", "Traceback:\n  in read_shard\nValueError")


def send(peer, **more):
    return Collective("send", "", 0, members=(peer,), p2p=True, **more)


def recv(peer, **more):
    return replace(send(peer, **more), name="recv")


def among(*ranks, number=3):
    return Collective("all_reduce", f"gloo:{hash(ranks)}", number, members=members_of(ranks))


ANY = Collective("recv", "", 0, p2p=True, any_source=True)


def ended(*waits, exceptions=()):
    scenario = stalled(*waits, step=20)
    for rank, error in dict(exceptions).items():
        scenario.inspections[rank] = replace(scenario.inspections[rank], exception=error)
    assert scenario.killed_after(60)
    return scenario.incident


@pytest.mark.parametrize(
    ("waits", "culprits"),
    [
        ([None, recv(0), recv(1), None], [0]),
        ([send(1), among(1, 3), None, recv(4), among(4, 5), None], [5]),
        ([ANY, recv(2), None, None], [2]),
        ([ANY, None], [1]),
        ([recv(1), send(0, other_peers=(2,)), None, None], [2]),
        ([recv(1, other_peers=(2,)), None, None, None], [1]),
        ([recv(1), recv(2, background=True), None, None], [1]),
        ([recv(1, background=True), None], [1]),
        ([recv(1), among(1, 2), among(1, 2), recv(2)], [1, 2]),
    ],
    ids=[
        "an idle rank is not awaited",
        "collectives and transfers in turn",
        "a named peer outranks any peer",
        "any peer",
        "a later transfer leads out of a cycle",
        "a later transfer is not yet due",
        "a posted receive is no waiting",
        "unless no rank waits otherwise",
        "a collective that has all its members",
    ],
)
def test_the_end_of_the_chain_is_blamed(waits, culprits):
    assert ended(*waits).ranks == culprits


def test_the_chain_is_told_from_the_culprit_outwards():
    assert ended(recv(1), among(1, 2), send(3, tag=5), None).details[:3] == (
        "rank 2 is waiting for it in send to rank 3 (tag 5)",
        "rank 1 is waiting in all_reduce #3 among ranks 1-2",
        "rank 0 is waiting in recv from rank 1",
    )


@pytest.mark.parametrize(
    ("waits", "culprits", "names"),
    [
        ([send(1), send(0)], [0, 1], "send"),
        ([recv(1), recv(2), recv(1), recv(2)], [1, 2], "recv"),
        ([REDUCE, REDUCE, recv(1), recv(2)], [1, 2], "all_reduce and recv"),
        ([among(0, 1), among(1, 2), among(2, 3), among(0, 3)], [0, 1, 2, 3], "all_reduce"),
    ],
)
def test_a_cycle_is_described_as_one(waits, culprits, names):
    incident = ended(*waits)
    assert (incident.kind, incident.ranks) == ("hang", culprits)
    assert f"waited for each other in {names} for 20 s" in incident.summary
    assert incident.details[0].startswith(f"rank {culprits[0]} is waiting for rank {culprits[1]}")


def test_a_cycle_is_no_proof_because_a_large_transfer_may_be_under_way():
    assert stalled(recv(1), recv(0)).killed_after(700) == 601


def test_a_mesh_of_16000_ranks_takes_linear_time_and_gets_short_messages():
    size, stages, hung = 16_000, 8, 9003
    width = size // stages
    own_stage = among(*range(hung // width * width, (hung // width + 1) * width))
    waits = {
        rank: own_stage
        if rank // width == hung // width
        else recv(rank + (width if rank < hung else -width))
        for rank in range(size)
        if rank != hung
    }
    ring = {rank: send((rank + 1) % size) for rank in range(size)}
    began = time.process_time()
    assert wait_graph.chain_ends(waits, size) == {hung}
    lines = wait_text.chain(waits, [hung], size)
    assert wait_graph.find_cycle(ring, size) == list(range(size))
    assert wait_graph.find_cycle(waits | {hung: recv(hung + width)}, size) == [hung, hung + width]
    assert time.process_time() - began < 3
    assert len("\n".join(lines)) < 500
    assert len(msgspec.msgpack.encode(own_stage)) < 300


@pytest.mark.parametrize("stray", [0, 1])
@pytest.mark.parametrize(
    ("its_fit", "other_fit"),
    [
        (CallFit(Expectation.NEW_SITE), CallFit(Expectation.FIRST_BARRIER)),
        (CallFit(period=1), CallFit(Expectation.AFTER_LOOP)),
        (CallFit(Expectation.FIRST_BARRIER), CallFit(period=1)),
        (CallFit(period=1), CallFit(period=30)),
        (CallFit(firsts=(2, 25, 26)), CallFit(Expectation.FIRST_BARRIER, firsts=(2,))),
        (CallFit(Expectation.OFF_TIME, firsts=(2,)), CallFit(firsts=(2, 3))),
    ],
)
def test_of_two_ranks_the_one_that_left_its_pattern_is_blamed(stray, its_fit, other_fit):
    waits = [replace(REDUCE, fit=its_fit), replace(BARRIER, fit=other_fit)]
    incident = ended(*waits[:: -1 if stray else 1])
    assert (incident.kind, incident.ranks) == ("desync", [stray])


def programs(*names, certain=True):
    calls = tuple(
        ProgramCall(
            n, name, f"all-reduce of {name[0]}", Expectation(4 * (name == "train")), certain
        )
        for n, name in enumerate(names, 1)
    )
    return Collective(f"the collectives of {names[-1]}", "", len(names), programs=calls)


@pytest.mark.parametrize(
    ("other", "seconds", "blame"),
    [
        (programs("train", "eval"), 10, ("desync", [1])),
        (programs("train", "eval", "train"), 10, ("desync", [1])),
        (programs("train", "eval", certain=False), 601, ("desync", [1])),
        (programs("train", "test"), 601, ("desync", [1])),  # It has the same collectives.
        (programs("train", "train", "eval"), 601, ("hang", [0])),  # Its Python is only ahead.
    ],
)
def test_jax_ranks_that_call_different_programs_are_a_desync(other, seconds, blame):
    scenario = stalled(programs("train", "train"), other)
    assert (scenario.killed_after(700), scenario.blame()) == (seconds, [blame])


@pytest.mark.parametrize("others", [REDUCE, recv(1)])
def test_an_exception_behind_a_barrier_is_the_cause(others):
    incident = ended(others, BARRIER, exceptions={1: BAD_RECORD})
    assert (incident.kind, incident.ranks) == ("crash", [1])
    assert incident.summary == "rank 1 on host0 raised ValueError: a bad record"
    assert "in read_shard" in incident.evidence


def test_an_exception_behind_the_end_of_nccl_is_the_cause():
    scenario = stalled(REDUCE, None, step=20)
    memory = ActiveException("OutOfMemoryError: CUDA out of memory", "")
    scenario.inspections[1] = found(1, "destroy_process_group", exception=memory)
    scenario.killed_after(60)
    assert scenario.blame() == [("oom", [1])]


def test_an_exception_is_shown_but_not_blamed_if_its_rank_waits_for_a_hung_one():
    incident = ended(None, BARRIER, exceptions={1: BAD_RECORD})
    assert (incident.kind, incident.ranks) == ("hang", [0])
    assert "rank 1 is still handling ValueError: a bad record" in incident.details


@pytest.mark.parametrize(
    "exceptions", [{0: BAD_RECORD, 1: BAD_RECORD}, {1: ActiveException(PEER, "")}]
)
def test_an_exception_that_all_share_or_that_a_peer_caused_is_not_blamed(exceptions):
    assert ended(REDUCE, BARRIER, exceptions=exceptions).ranks == []


def test_an_exception_whose_barrier_lost_its_peer_is_the_cause():
    scenario = Scenario()
    scenario.exits(0, 0, at=events.RankStatus(returned=True))
    scenario.says(1, events.ExceptionReport(1.0, PEER, "", earlier=(BAD_RECORD.summary,)))
    scenario.exits(1, 1)
    scenario.clears()
    assert scenario.incident.summary == "rank 1 on host0 raised ValueError: a bad record"


@pytest.mark.parametrize(
    ("calls", "blame"),
    [
        ([events.UnusualCall("all_reduce")], ("desync", [1])),
        ([events.UnusualCall("all_reduce", BAD_RECORD)], ("crash", [1])),
        ([events.UnusualCall("all_reduce", BAD_RECORD), events.UnusualCall("")], ("desync", [0])),
    ],
)
def test_gloos_abort_is_blamed_on_the_rank_with_an_unusual_call(calls, blame):
    scenario, line = Scenario(), "Is there a distributed collective mismatch in your code?"
    for call in calls:
        scenario.says(1, call)
    scenario.exits(0, -6, log_matches=(LogMatch(0, "collective-mismatch", line, 0.0),))
    scenario.clears()
    assert scenario.blame() == [blame]
