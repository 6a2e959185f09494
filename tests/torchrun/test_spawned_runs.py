"""Ranks that the script, torchrun or mpirun starts below a worker, in real runs."""

import json
import shutil
import signal
import sys
from pathlib import Path

import pytest

from harness import ELAUNCH, elaunch, free_port, workload

SCRIPT, JAX = workload("spawning"), workload("spawning_jax")
MPIRUN = ("--no-python", "mpirun", "--allow-run-as-root", "--oversubscribe", "-np", 2)
TORCHRUN = ("--no-python", Path(sys.executable).with_name("torchrun"), "--standalone")
needs_mpi = pytest.mark.skipif(not shutil.which("mpirun"), reason="it needs Open MPI")
POISONED, KILLED = "raised ValueError: a poisoned batch", "was killed by SIGKILL"


def slow(*values, marks=()):
    return pytest.param(*values, marks=[pytest.mark.slow, *marks])


def log_of(run, *words):
    return elaunch("logs", "run", *words, cwd=run.folder).stdout


def test_a_hung_rank_is_shown_and_blamed_and_each_rank_has_a_log(launcher):
    run = launcher.start("timeouts.step=4", SCRIPT, "fork", RANK_FAULTS="hang 1 5").finish(1)
    status = run.status()
    (incident,) = status["incidents"]
    assert (incident["kind"], incident["ranks"]) == ("hang", [1])
    assert "hung in sleep_for_good" in incident["summary"]
    assert "rank 0 is waiting for it in all_reduce" in incident["details"][0]
    assert status["world_size"] == 2  # the loaders' workers are not ranks
    assert status["ranks"][1]["pid"] == run.notes("rank_fault")[0]["pid"]
    for rank in range(2):
        lines = [line for line in log_of(run, "--rank", rank).splitlines() if line[:4] == "rank"]
        assert lines == [f"rank {rank} starts", f"rank {rank} trains"]
        assert run.output.count(f"rank {rank} trains\n") == 1 + rank  # the incident quotes one
    assert not run.alive()


@pytest.mark.parametrize(
    ("words", "fault", "summary"),
    [
        ((SCRIPT, "fork"), "raise 1 start", POISONED),
        slow((SCRIPT, "spawn"), "raise 1 5", POISONED),
        slow((SCRIPT, "process"), "kill 1 5", KILLED),
        slow((SCRIPT, "popen"), "raise 1 5", POISONED),
        slow((*TORCHRUN, "--nproc-per-node=2", SCRIPT, "placed"), "kill 1 5", KILLED),
        slow((*MPIRUN, sys.executable, JAX), "raise 1 5", POISONED, marks=[needs_mpi]),
        pytest.param((SCRIPT, "forkserver"), "kill 1 5", KILLED, marks=pytest.mark.drill),
        pytest.param((JAX, "late"), "raise 1 5", POISONED, marks=pytest.mark.drill),
    ],
)
def test_the_first_rank_to_fail_is_blamed_with_its_own_error(launcher, words, fault, summary):
    run = launcher.start(*words, RANK_FAULTS=fault).finish(1)
    (incident,) = run.status()["incidents"]
    assert run.notes("rank_fault")
    assert (incident["kind"], incident["ranks"]) == ("crash", [1])
    assert incident["summary"].endswith(summary)
    assert incident["log"].endswith("rank-1.log")
    assert ("a poisoned batch" in log_of(run, "--rank", 1)) == (summary == POISONED)
    assert not run.alive()


@pytest.mark.slow
def test_a_parent_may_catch_a_failure_spawn_again_and_work_on(launcher):
    faults = "raise 1 5, wait parent after"
    run = launcher.start(SCRIPT, "fork", 2, RANK_FAULTS=faults, CATCH=1)
    run.until(lambda: len(run.notes("rank_fault")) == 2)
    parent = run.notes("rank_fault")[1]["pid"]
    run.until(lambda: [each["pid"] for each in run.status()["ranks"]] == [parent])
    (run.folder / "notes/go").touch()
    assert run.finish().blame() == []
    assert [each["round"] for each in run.notes("end")] == [1, 1]
    assert f"{POISONED}, but the script that started it went on" in run.output
    assert "[parent 0] the parent goes on" in log_of(run)


@pytest.mark.slow
def test_a_stop_ends_the_ranks_and_blames_none(launcher):
    run = launcher.start(SCRIPT, "fork", RANK_FAULTS="hang 1 5")
    run.until(lambda: run.notes("rank_fault") and run.status()["world_size"] == 2)
    assert "rank 1:\n  Condition.wait" in elaunch("stacks", "run", cwd=run.folder).stdout
    run.process.send_signal(signal.SIGTERM)
    assert run.finish(75).blame() == [("preempted", [], None)]
    assert not run.alive()


@pytest.mark.drill
def test_ranks_on_two_nodes_are_blamed_and_restarted(launcher):
    common = ("--nnodes=2", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--max-restarts=1")
    head, other = (
        launcher.run(
            [ELAUNCH, *common, f"--node-rank={node}", f"run.dir={folder}", SCRIPT, "fork"],
            ELAUNCH_TOKEN="a token for this test",
            RANK_FAULTS="raise 3 5",
        )
        for node, folder in enumerate(("run", "other"))
    )
    other.finish()
    assert head.finish().blame() == [("crash", [3], None)]
    assert POISONED in json.dumps(head.status()["incidents"])
    assert sorted(each["rank"] for each in head.notes("end")) == [0, 1, 2, 3]
    assert "rank 2 trains" in (launcher.folder / "other/logs/attempt-1/rank-2.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("joins", [False, True])
def test_the_api_says_what_it_cannot_do_in_such_a_rank(launcher, joins):
    (launcher.folder / "train.py").write_text(
        "import elaunch, torch\n"
        "def train(rank):\n"
        f"    if {joins}: torch.distributed.init_process_group('gloo', rank=rank, world_size=2)\n"
        "    print('size', elaunch.init('torch').world_size)\n"
        "torch.multiprocessing.start_processes(train, nprocs=2, start_method='fork')\n"
    )
    run = launcher.start("train.py").finish(0 if joins else 2)
    assert run.output.count("size 2") == 2 * joins
    assert run.output.count("elaunch.init works as under torchrun") == joins
    assert joins or "elaunch.init cannot tell the rank" in run.status()["incidents"][0]["summary"]
