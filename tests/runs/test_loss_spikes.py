"""Spikes in real jobs: the warning, going back, and what a resume remembers."""

import re

import pytest

from cluster.nodes import LONG_SILENCE, Nodes
from elaunch.checkpoint import step_folders
from elaunch.checkpoint.storage import open_folder
from harness import Launcher, workload

SCRIPT, ROLLBACK = workload("spiky_job"), "restart.on_spike=rollback"


def stored_steps(run):
    return step_folders.committed_steps(open_folder(run.folder / "run/checkpoints"))


def test_a_miscalculation_is_blamed_and_the_run_ends_as_an_undisturbed_one(launcher, tmp_path):
    words = (ROLLBACK, "workers.per_node=2", SCRIPT, "torch", 150)
    run = launcher.start(*words, RANK_FAULTS="miscalculate 1 70").finish()
    assert run.blame() == [("spike", [1], 70)]
    assert "miscalculated" in run.output
    with Launcher(tmp_path / "calm") as other:
        calm = other.start(*words).finish()
        assert calm.status()["warnings"] == []
    assert run.notes("end")[-1]["digest"] == calm.notes("end")[-1]["digest"]


@pytest.mark.slow
def test_a_bad_batch_in_the_last_steps_is_skipped_in_jax(launcher):
    run = launcher.start(ROLLBACK, "checkpoint.every=25", SCRIPT, "jax", 100, 98).finish()
    status = run.status()
    assert status["skipped"] == [98]
    assert "rank 0 had rows" in status["incidents"][-1]["rows"]
    assert run.notes("end")[-1]["size"] < 2


@pytest.mark.slow
def test_a_spike_just_after_a_restart_is_warned_of_and_its_step_outlasts_the_launch(launcher):
    words = ("checkpoint.every=10", "checkpoint.keep=1", "run.resume=always", SCRIPT, "torch")
    run = launcher.start(*words, 100, 57, RANK_FAULTS="kill 0 55").finish()
    assert [kind for kind, _, _ in run.blame()] == ["crash"]
    assert re.findall(r"elaunch rewind \S*run (.*)", run.output) == ["--to 50 --skip 56:60"]
    assert stored_steps(launcher.start(*words, 140, 57).finish()) == [50, 140]


@pytest.mark.drill
def test_a_miscalculation_on_another_node_is_blamed(launcher):
    job = Nodes(launcher, "--nnodes=2", LONG_SILENCE, ROLLBACK, SCRIPT, "torch", 150)
    head, follower = job.start(0), job.start(1, RANK_FAULTS="miscalculate 1 70")
    assert head.finish().blame() == [("spike", [1], 70)]
    assert follower.finish().notes("end")[-1]["size"] < 2
