"""Recipes through the command line."""

import os
import shutil
import signal

import pytest

import elaunch
from compare import bits
from harness import ROOT, Launcher
from harness import elaunch as command


@pytest.mark.slow
def test_librispeech_survives_kill_9_and_more_steps_extend_it(launcher, tmp_path):
    cache = f"recipe.cache={tmp_path}/cache"
    words = ("+recipe=librispeech", cache, "recipe.eval_sample=4", "checkpoint.every=5")
    with Launcher(tmp_path / "calm") as other:
        other.start(*words, "recipe.steps=20").finish()
        calm = other.start(*words, "recipe.steps=60").finish()
    assert "resumed from step 20" in calm.output

    run = launcher.start(*words, "recipe.steps=60")
    victim = run.until(lambda: (run.folder / "run/journal").exists() and run.status()["ranks"])[1]
    run.until(lambda: any(run.folder.glob("run/checkpoints/*/manifest.json")))
    os.kill(victim["pid"], signal.SIGKILL)
    assert [ranks for _, ranks, _ in run.finish().blame()] == [[1]]
    assert "synthetic" in run.output
    assert "WER" in run.output
    mine, theirs = (elaunch.load(each.folder / "run/checkpoints") for each in (run, calm))
    assert bits(mine) == bits(theirs)

    (corrupt, *_) = sorted(
        shutil.copytree(next(tmp_path.glob("cache/**/train*")).parent, tmp_path / "speech").rglob(
            "*.flac"
        )
    )
    corrupt.write_bytes(b"not audio")
    refused = launcher.start("run.dir=other", *words, "recipe.data=speech").finish(2)
    assert refused.output.count(corrupt.name) == 1
    assert "Traceback" not in refused.output


def test_a_users_recipe_runs_its_own_script_with_its_settings(tmp_path):
    (tmp_path / "conf/recipe").mkdir(parents=True)
    (tmp_path / "conf/recipe/mine.yaml").write_text("entry: {script: show.py}\nrate: 0.1\n")
    (tmp_path / "conf/show.py").write_text("import elaunch; print(elaunch.recipe_settings())")
    done = command("--config-dir", "conf", "+recipe=mine", "recipe.rate=3e-4", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[0] == "{'rate': 0.0003}"
    assert "rate: 0.0003" in (tmp_path / "runs/mine/resolved-config.yaml").read_text()


def test_a_copy_of_the_recipe_is_accepted_as_the_docs_describe(tmp_path):
    shutil.copytree(ROOT / "recipes/librispeech", tmp_path / "speech")
    (tmp_path / "conf/recipe").mkdir(parents=True)
    text = (ROOT / "configs/recipe/librispeech.yaml").read_text()
    (tmp_path / "conf/recipe/mine.yaml").write_text(
        text.replace("elaunch.recipes.librispeech", "speech")
    )
    done = command("--config-dir", "conf", "+recipe=mine", "recipe.steps=0", cwd=tmp_path)
    assert "recipe.steps must be a positive number" in done.stderr
