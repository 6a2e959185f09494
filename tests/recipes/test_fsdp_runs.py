"""The fsdp recipe through the command line: kills, other splits, and what is stored."""

import json
import math
import re
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load

import elaunch
import harness
from compare import bits
from elaunch.recipes.fsdp.sizes import SIZES
from elaunch.recipes.fsdp.with_torch.model import Decoder
from harness import Launcher

# On two ranks, one has no held-out window to score. On three, shares of the batch are 3, 2 and 2.
SMALL = ("recipe.eval_sample=1", "recipe.batch_size=7", "recipe.micro_batch_size=2")
SHORT = ("recipe.warmup_steps=5", "recipe.steps=16", "checkpoint.every=4", "checkpoint.keep=4")

# The recipe itself, storing a copy of what `restore` gave it. If asked, rank 1 dies once in
# step 10, as soon as a stored checkpoint proves that some snapshot is good.
WATCHED = """
import os, runpy, signal, sys, time
from pathlib import Path
import elaunch

restore, commit = elaunch.Job.restore, elaunch.Job.commit

def restore_and_copy(job, like, **options):
    state = restore(job, like, **options)
    if job.step:
        elaunch.save(state, "restored", collective=True)
    return state

def die_or_commit(job, state, **metrics):
    if (job.rank, job.step) == (1, 10) and Path("kill").exists():
        Path("kill").unlink()
        while not any(Path("run/checkpoints").glob("*/manifest.json")):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
    commit(job, state, **metrics)

elaunch.Job.restore, elaunch.Job.commit = restore_and_copy, die_or_commit
framework = elaunch.recipe_settings()["framework"]
runpy.run_module("elaunch.recipes.fsdp.with_" + framework + ".train", run_name="__main__")
assert len({"jax", "torch"} & sys.modules.keys()) == 1, "it imported the other framework"
"""


def train(launcher, framework, *words):
    (launcher.folder / "watched.py").write_text(WATCHED)
    (launcher.folder / "recipe").mkdir()
    (launcher.folder / "recipe/watched.yaml").write_text(
        "defaults: [fsdp, _self_]\nentry: {module: watched}\n"
    )
    choice = ("--config-dir", ".", "+recipe=watched", f"recipe.framework={framework}")
    return launcher.start(*choice, *SMALL, *SHORT, *words).finish()


def stored(run, step):
    return run.folder / f"run/checkpoints/step-{step:08}"


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def final_scores(run):
    return manifest(stored(run, 16))["origin"]["metrics"]


def survive_a_kill(launcher, framework, *words, source="memory"):
    (launcher.folder / "kill").touch()
    run = train(launcher, framework, *words)
    assert run.blame() == [("crash", [1], 10)]
    assert re.search(rf"resumed from step \d+ \({source}", run.output), run.output
    return run


def assert_sharded(folder, world_size):
    """Each rank wrote its own part of each weight, of its average and of its two moments."""
    found = manifest(folder)
    arrays = {name: info["shape"] for name, info in found["arrays"].items()}
    weights = [shape for name, shape in arrays.items() if name.startswith("model/")]
    sharded = {name: shape for name, shape in arrays.items() if shape in weights}
    assert len(sharded) == 4 * len(weights) > 0
    for name, shape in sharded.items():
        shards = found["shards"][name]
        writers = sorted(int(re.search(r"-r(\d+)-", shard["file"])[1]) for shard in shards)
        assert writers == list(range(world_size)), name
        for shard in shards:
            volume = math.prod(stop - start for start, stop in shard["box"])
            assert volume == pytest.approx(math.prod(shape) / world_size, rel=0.1), name


@pytest.mark.slow
def test_a_killed_run_recovers_and_stores_its_state_in_shards(launcher):
    run = survive_a_kill(launcher, "torch")
    assert_sharded(stored(run, 16), 2)
    scores = final_scores(run)
    assert scores["held_out_loss"] < scores["ema_loss"] < 5  # from ln 1024, or 6.9


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    runs = {}

    def run(framework):
        if framework not in runs:
            with Launcher(tmp_path_factory.mktemp(framework)) as launcher:
                runs[framework] = train(launcher, framework)
                assert runs[framework].blame() == []
        return runs[framework]

    return run


@pytest.mark.drill
def test_both_frameworks_train_alike(undisturbed):
    in_torch, in_jax = (final_scores(undisturbed(framework)) for framework in ("torch", "jax"))
    assert in_torch.keys() == {"loss", "held_out_loss", "ema_loss"}
    assert in_jax == pytest.approx(in_torch, rel=1e-4)


@pytest.mark.drill
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_sharded_snapshot_resumes_bit_for_bit(launcher, undisturbed, framework):
    calm, run = undisturbed(framework), survive_a_kill(launcher, framework)
    assert bits(elaunch.load(stored(run, 16))) == bits(elaunch.load(stored(calm, 16)))
    assert_sharded(stored(run, 16), 2)


@pytest.mark.drill
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_three_ranks_go_on_from_the_state_that_two_stored(launcher, undisturbed, framework):
    calm = undisturbed(framework)
    run = train(
        launcher, framework, "workers.per_node=3", f"checkpoint.start_from={stored(calm, 8)}"
    )
    assert bits(elaunch.load(run.folder / "restored")) == bits(elaunch.load(stored(calm, 8)))
    assert_sharded(run.folder / "restored", 3)
    assert_sharded(stored(run, 16), 3)
    assert final_scores(run) == pytest.approx(final_scores(calm), rel=1e-4)


def split(stages, shards, tensor_ranks=1):
    """The norm is low enough to clip in every step, so that a wrong one shows in the moments."""
    return (
        f"workers.per_node={stages * shards * tensor_ranks}",
        f"recipe.pipeline_stages={stages}",
        f"recipe.tensor_ranks={tensor_ranks}",
        "recipe.max_gradient_norm=0.1",
    )


@pytest.fixture(scope="module")
def two_by_two(tmp_path_factory):
    with Launcher(tmp_path_factory.mktemp("two_by_two")) as launcher:
        run = train(launcher, "torch", *split(2, 2))
        assert run.blame() == []
    return run


def exported(folder, *words):
    """By name. `elaunch.load` would number an optimizer's state, in an order set by the split."""
    with tempfile.TemporaryDirectory() as scratch:
        done = harness.elaunch("checkpoint", "export", folder, "x.safetensors", *words, cwd=scratch)
        assert done.returncode == 0, done.stderr
        return dict(sorted(load(Path(scratch, "x.safetensors").read_bytes()).items()))


@pytest.mark.drill
@pytest.mark.parametrize("other", [(4, 1), (1, 4), (1, 2, 2), (2, 1, 2)], ids=str)
def test_a_run_of_two_stages_by_two_shards_resumes_on_another_split(launcher, two_by_two, other):
    shutil.copytree(stored(two_by_two, 12), stored(launcher, 12))
    run = train(launcher, "torch", *split(*other))
    assert "resumed from step 12" in run.output
    assert bits(exported(run.folder / "restored")) == bits(exported(stored(two_by_two, 12)))

    # Shards that were loaded and stored in the same wrong order would pass so far.
    assert final_scores(run) == pytest.approx(final_scores(two_by_two), rel=1e-4)
    ours, theirs = exported(stored(run, 16)), exported(stored(two_by_two, 16))
    assert len(theirs) == 5 * 28  # for each weight: itself, its average, two moments and a step
    for name, array in theirs.items():
        # A key's bias has no effect, so its gradient is rounding noise, which AdamW magnifies.
        if "attention_in.bias" not in name:
            assert torch.dist(ours[name], array) <= 1e-3 * array.norm(), name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "words"), [("memory", []), ("run/checkpoints", ["snapshot.memory=0"])]
)
def test_a_pipeline_with_a_killed_rank_ends_with_the_same_bits(launcher, two_by_two, source, words):
    run = survive_a_kill(launcher, "torch", *split(2, 2), *words, source=source)
    assert bits(elaunch.load(stored(run, 16))) == bits(elaunch.load(stored(two_by_two, 16)))


@pytest.mark.slow
def test_a_pipeline_exports_the_whole_model_under_its_own_names(two_by_two):
    weights = exported(stored(two_by_two, 16), "--subtree", "model")
    Decoder(SIZES["tiny"]).load_state_dict(weights, strict=True)
