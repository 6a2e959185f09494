"""Which of a node's spawned processes are ranks."""

from elaunch.agent.spawned.numbering import Candidate, RankNumbering
from elaunch.worker.spawned.messages import LauncherIndex


def spawn(numbering, *processes, worker=0):
    for index, process in enumerate(processes):
        numbering.add(process, Candidate(worker, LauncherIndex(index)))


def test_siblings_are_numbered_from_the_first_that_joins():
    numbering = RankNumbering(workers=2)
    spawn(numbering, -1, -2, worker=1)
    assert numbering.ranks == {}
    numbering.join(-2, 3, 4)
    assert numbering.ranks == {-1: 2, -2: 3}
    numbering.join(-1, 0, 4)
    assert (numbering.ranks, numbering.round) == ({-1: 0, -2: 3}, 1)


def test_a_second_set_of_ranks_begins_a_round_unless_the_first_still_runs():
    numbering = RankNumbering(workers=1)
    spawn(numbering, -1, -2)
    assert numbering.join(-1, 0, 2)
    assert numbering.join(-2, 1, 2)
    spawn(numbering, -3, -4)
    assert not numbering.join(-3, 0, 2)
    for process in (-1, -2, -3, -4):
        numbering.end(process, failed=False)
    spawn(numbering, -5, -6)
    assert numbering.join(-6, 1, 2)
    assert (numbering.ranks, numbering.round) == ({-5: 0, -6: 1}, 2)


def test_the_children_of_an_ordinary_rank_are_helpers_even_with_a_group():
    numbering = RankNumbering(workers=4)
    spawn(numbering, -1, -2)
    numbering.join(-1, 0, 2)
    numbering.join(0, 0, 4)
    numbering.join(-2, 1, 2)
    assert numbering.ranks == {}


def test_a_worker_that_joins_its_children_is_one_of_the_ranks():
    numbering = RankNumbering(workers=2)
    numbering.join(1, 2, 4)
    assert numbering.ranks == {}
    numbering.add(-1, Candidate(1))
    numbering.join(-1, 3, 4)
    assert numbering.ranks == {1: 2, -1: 3}


def test_indices_become_ranks_only_if_one_of_their_processes_has_failed():
    numbering = RankNumbering(workers=2)
    spawn(numbering, -1, -2, worker=1)
    numbering.number_unjoined(1, failed=set())
    assert numbering.ranks == {}
    numbering.end(-2, failed=True)
    numbering.number_unjoined(1, failed={-2})
    assert (numbering.ranks, numbering.world_size) == ({-1: 2, -2: 3}, 4)
