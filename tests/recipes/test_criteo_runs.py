"""The recipe through the command line."""

import gzip
import os
import re
import signal

import pytest

import elaunch
from compare import bits
from elaunch.recipes.criteo.synthetic import day_of_clicks
from harness import Launcher
from harness import elaunch as command


def kill_rank_one_after_a_checkpoint(run):
    victim = run.until(lambda: (run.folder / "run/journal").exists() and run.status()["ranks"])[1]
    run.until(lambda: any(run.folder.glob("run/checkpoints/*/manifest.json")))
    os.kill(victim["pid"], signal.SIGKILL)


@pytest.mark.slow
def test_a_killed_run_goes_on_within_a_gzip_file_up_to_its_malformed_row(launcher, tmp_path):
    (tmp_path / "day_0.gz").write_bytes(gzip.compress(day_of_clicks(0, 20_000) + b"oops\n", 1))
    (tmp_path / "day_1").write_bytes(day_of_clicks(1, 1001))
    data = ("recipe.data=day_0.gz", "recipe.held_out=day_1", "recipe.batch_size=125")
    run = launcher.start("+recipe=criteo", *data, "recipe.eval_every=150", "checkpoint.every=10")
    kill_rank_one_after_a_checkpoint(run)

    assert run.finish(2).blame()[0][:2] == ("crash", [1])
    assert "day_0.gz, line 20001: expected 40 fields, found 1" in run.output
    assert "Traceback" not in run.output.partition("resumed from step")[2]
    assert "resumed from step" in run.output
    first, last = map(float, re.findall(r"\(1,001 rows\): .* AUC (\S+)", run.output))
    assert last > max(first, 0.5) + 0.1
    position = elaunch.load(tmp_path / "run/checkpoints", subtree="position")
    assert position["bookmark"]["rows"] == 125 * position["step"] > 125 * 100


@pytest.mark.drill
def test_three_ranks_survive_a_kill_bit_for_bit_and_two_extend_their_run(launcher, tmp_path):
    words = ("+recipe=criteo", f"recipe.cache={tmp_path}/cache", "checkpoint.every=20")
    with Launcher(tmp_path / "calm") as other:
        calm = other.start(*words, "workers.per_node=3", "recipe.steps=100").finish()
    run = launcher.start(*words, "workers.per_node=3", "recipe.steps=100")
    kill_rank_one_after_a_checkpoint(run)
    assert [ranks for _, ranks, _ in run.finish().blame()] == [[1]]
    assert "synthetic" in run.output
    mine, theirs = (elaunch.load(each.folder / "run/checkpoints") for each in (run, calm))
    assert bits(mine) == bits(theirs)

    extended = launcher.start(*words, "workers.per_node=2", "recipe.steps=110").finish()
    assert "resumed from step 100" in extended.output
    position = elaunch.load(tmp_path / "run/checkpoints", subtree="position")
    assert position["file"] == "synthetic_day_1"
    assert position["bookmark"]["rows"] == 110 * 512 - 40_000


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ("recipe.data=nowhere", "there is no file or folder 'nowhere'"),
        ("recipe.held_out=.", "Set recipe.data"),
        ("recipe.table_learning_rate=-1", "must be a positive number"),
    ],
)
def test_bad_settings_are_refused_before_anything_starts(tmp_path, setting, complaint):
    done = command("+recipe=criteo", setting, cwd=tmp_path)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert complaint in done.stderr
