"""Recipes through the command line."""

import os
import shutil
import signal

import jax
import numpy as np
import pytest

import elaunch
from compare import bits
from elaunch.recipes.librispeech.synthetic import write_speaker
from harness import ROOT, Launcher
from harness import elaunch as command


def finish_despite_a_kill(run, rank):
    ranks = run.until(lambda: (run.folder / "run/journal").exists() and run.status()["ranks"])
    run.until(lambda: any(run.folder.glob("run/checkpoints/*/manifest.json")))
    os.kill(ranks[rank]["pid"], signal.SIGKILL)
    assert [culprits for _, culprits, _ in run.finish().blame()] == [[rank]]


@pytest.mark.slow
@pytest.mark.core
def test_librispeech_survives_kill_9_and_more_steps_extend_it(launcher, tmp_path):
    cache = f"recipe.cache={tmp_path}/cache"
    words = ("+recipe=librispeech", cache, "recipe.eval_sample=4", "checkpoint.every=5")
    with Launcher(tmp_path / "calm") as other:
        other.start(*words, "recipe.steps=20").finish()
        calm = other.start(*words, "recipe.steps=60").finish()
    assert "resumed from step 20" in calm.output

    run = launcher.start(*words, "recipe.steps=60")
    finish_despite_a_kill(run, rank=1)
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


@pytest.fixture
def start_in_jax(tmp_path):
    """Starts short runs on a few utterances, with a torch that cannot be imported."""
    write_speaker(tmp_path / "speech/train", speaker=1, utterances=8)
    write_speaker(tmp_path / "speech/dev", speaker=2, utterances=1)  # some ranks get none
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/torch.py").write_text("raise ImportError('no torch here')")
    path = [str(tmp_path / "broken"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {"PYTHONPATH": os.pathsep.join(path), "JAX_DISABLE_MOST_OPTIMIZATIONS": 1}
    words = ("+recipe=librispeech", "recipe.framework=jax", f"recipe.data={tmp_path}/speech")
    words += ("recipe.batch_size=4", "recipe.eval_sample=2")
    return lambda launcher, *more: launcher.start(*words, *more, **environment)


@pytest.mark.slow
@pytest.mark.core
def test_librispeech_in_jax_needs_no_torch_and_survives_kill_9(launcher, start_in_jax):
    run = start_in_jax(launcher, "workers.per_node=1", "recipe.steps=20", "checkpoint.every=2")
    finish_despite_a_kill(run, rank=0)
    assert "step 20, held-out dev (1 utterances): WER" in run.output


@pytest.mark.drill
def test_shampoo_resumes_exactly_on_3_ranks_and_goes_on_alike_on_2(tmp_path, start_in_jax):
    def start(launcher, ranks, *more):
        words = ("recipe.optimizer=shampoo", "checkpoint.every=22", "recipe.steps=42", *more)
        return start_in_jax(launcher, f"workers.per_node={ranks}", *words)

    def state(launcher, step):
        return elaunch.load(launcher.folder / f"run/checkpoints/step-{step:08}")

    def weights(launcher, step):
        leaves = jax.tree.leaves(state(launcher, step)["model"])
        return np.concatenate([np.ravel(leaf) for leaf in leaves])

    # Roots are computed at steps 20 and 40: before the restart, and after it.
    with Launcher(tmp_path / "killed") as killed, Launcher(tmp_path / "shrunk") as shrunk:
        finish_despite_a_kill(start(killed, 3), rank=1)
        with Launcher(tmp_path / "calm") as calm:
            start(calm, 3).finish()
        assert bits(state(killed, 42)) == bits(state(calm, 42))

        halfway = f"checkpoint.start_from={calm.folder}/run/checkpoints/step-00000022"
        assert "step 0, training sample" not in start(shrunk, 2, halfway).finish().output
    travelled = np.linalg.norm(weights(calm, 42) - weights(calm, 22))
    assert np.linalg.norm(weights(shrunk, 42) - weights(calm, 42)) < 0.02 * travelled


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
