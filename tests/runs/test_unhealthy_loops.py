"""Repeated failures, non-finite state and memory leaks, in a loop that uses the API."""

import json
import shlex

import pytest
import torch

import elaunch
from harness import ELAUNCH, workload

TWO = ("workers.per_node=2", "checkpoint.every=5")


def steps(run, rank=0):
    return [note["step"] for note in run.notes("step") if note["rank"] == rank]


@pytest.mark.slow
def test_a_repeated_failure_stops_the_run_and_its_replay_runs_only_that_step(launcher):
    run = launcher.start(*TWO, workload("fragile_job"), 20, POISON=4 * 7 + 3).finish(1)
    assert run.blame() == [("crash", [1], 7)] * 3
    assert "rank 1 had rows 30, 31 (of 4000)" in run.output

    stored, before = sorted((run.folder / "run/checkpoints").rglob("*")), len(steps(run))
    replay = launcher.run([ELAUNCH, *shlex.split(run.status()["incidents"][-1]["replay"])[1:]])
    assert "step 7 passed this time" in replay.finish().output
    assert (steps(run)[before:], run.notes("end")) == ([7], [])
    assert sorted((run.folder / "run/checkpoints").rglob("*")) == stored
    assert run.status()["state"] == "failed"


@pytest.mark.slow
def test_a_step_that_makes_the_weights_nan_is_found_and_skipped_with_its_rows(launcher):
    words = ("restart.on_repeat=skip", "restart.max=2", workload("fragile_job"), 12)
    run = launcher.start(*TWO, *words, NAN_ROW=4 * 6 + 3, RANK_FAULTS="overflow 0 2, overflow 1 4")
    incidents = run.finish().status()["incidents"]
    assert len(run.notes("rank_fault")) == 2
    assert [(each["kind"], each["ranks"]) for each in incidents] == [("non-finite", [1])] * 3
    assert (incidents[-1]["step"], run.status()["skipped"]) == (6, [6])
    assert "NaN in model/weight" in incidents[-1]["summary"]

    last_attempt = [note for note in run.notes("step") if note["rank"] == 0][-5:]
    assert [note["rows"][0] for note in last_attempt] == [4 * step for step in range(7, 12)]
    folders = sorted((run.folder / "run/checkpoints").glob("step-*"))
    assert json.loads((folders[-1] / "manifest.json").read_text())["skipped"] == [6]
    assert all(torch.isfinite(elaunch.load(each)["model"]["weight"]).all() for each in folders)


def test_a_nan_loss_brings_the_rollback_forward(launcher):
    words = ("checkpoint.every=1000", "restart.max=0", workload("fragile_job"), 1000)
    run = launcher.start(*words, RANK_FAULTS="nan 0 3", PAUSE=0.05).finish(1)
    assert run.blame() == [("non-finite", [0], 4)]
    assert len(steps(run)) < 500
    assert (run.status()["good_step"] or 0) <= 3


@pytest.mark.slow
def test_a_leak_is_forecast_and_located_and_its_restart_loses_no_step(launcher):
    words = ("memory.limit=1400MiB", "restart.max=0", workload("fragile_job"), 260)
    run = launcher.start("workers.per_node=2", *words, LEAK=4).finish()
    assert {(kind, *ranks) for kind, ranks, _ in run.blame()} == {("leak", 1)}
    assert steps(run) == list(range(260))
    assert "runs out in about" in run.output
    assert "in phase augment" in run.status()["incidents"][0]["evidence"]
