"""The albert recipe through the command line."""

import os
import signal

import pytest

import elaunch
from compare import bits
from harness import Launcher


def kill_and_compare(launcher, calm, *words):
    """Kill rank 1 after the first checkpoint. Returns the state, which must be that of `calm`."""
    run = launcher.start(*words)
    victim = run.until(lambda: (run.folder / "run/journal").exists() and run.status()["ranks"])[1]
    run.until(lambda: any(run.folder.glob("run/checkpoints/*/manifest.json")))
    os.kill(victim["pid"], signal.SIGKILL)
    assert [ranks for _, ranks, _ in run.finish().blame()] == [[1]]
    assert "generated text" in run.output
    assert "sentence order" in run.output
    mine, theirs = (elaunch.load(each.folder / "run/checkpoints") for each in (run, calm))
    assert bits(mine) == bits(theirs)
    return mine


@pytest.mark.slow
def test_albert_survives_kill_9(launcher, tmp_path):
    words = ("+recipe=albert", f"recipe.cache={tmp_path}/cache", "checkpoint.every=5")
    words += ("recipe.steps=40", "recipe.eval_sample=4")
    words += ("recipe.batch_size=5", "recipe.micro_batch_size=2")
    with Launcher(tmp_path / "calm") as other:
        kill_and_compare(launcher, other.start(*words).finish(), *words)


@pytest.mark.drill
def test_three_ranks_in_fp16_keep_their_loss_scale_when_killed_or_extended(launcher, tmp_path):
    words = ("+recipe=albert", f"recipe.cache={tmp_path}/cache", "checkpoint.every=5")
    words += ("workers.per_node=3", "recipe.precision=fp16", "recipe.eval_sample=2")
    words += ("recipe.batch_size=4", "recipe.micro_batch_size=1")
    with Launcher(tmp_path / "calm") as other:
        other.start(*words, "recipe.steps=10").finish()
        calm = other.start(*words, "recipe.steps=30").finish()
    assert "resumed from step 10" in calm.output
    state = kill_and_compare(launcher, calm, *words, "recipe.steps=30")
    assert state["scaler"]["scale"] < 2**16  # it overflowed, so those steps were skipped
    assert 0 < state["optimizer"]["state"][0]["step"] < 30
