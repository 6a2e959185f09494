"""The settings, and the passes that each rank gets from them."""

import functools
import subprocess
import sys
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import yaml

from elaunch import UsageError
from elaunch.recipes.fsdp.batches import Batches, prepare_corpus
from elaunch.recipes.fsdp.settings import Settings
from elaunch.worker import sampler
from harness import ROOT

DEFAULTS = yaml.safe_load((ROOT / "configs/recipe/fsdp.yaml").read_text())


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def settings(**changes):
    return msgspec.convert(DEFAULTS | changes, Settings)


def write_text(folder, **words):
    for name, count in words.items():
        numbers = np.random.default_rng(count).integers(10**6, size=count)
        (folder / f"{name}.txt").write_text(" ".join(map(str, numbers)))
    return str(folder)


def ranks(world_size, chosen):
    """One for each share of the data."""
    indices = functools.partial(sampler.indices, shuffle=True)
    job = SimpleNamespace(world_size=world_size, indices=indices)
    corpus, shards = prepare_corpus(chosen), world_size // chosen.pipeline_stages
    return [Batches(job, corpus, chosen, shard=(n, shards)) for n in range(shards)]


def real_windows(passes_by_rank):
    """Those that count, once the ranks are seen to make the same passes of at most two rows."""
    (shapes,) = {tuple(windows.shape for windows, _ in passes) for passes in passes_by_rank}
    assert max(shapes)[0] <= 2
    every_pass = [each for passes in passes_by_rank for each in passes]
    windows, parts = map(np.concatenate, zip(*every_pass, strict=True))
    np.testing.assert_allclose(parts[parts > 0], 1 / np.count_nonzero(parts), rtol=1e-6)
    return windows[parts > 0].tolist()


@pytest.mark.parametrize("rows", [1, 2, 7])
def test_all_ranks_make_the_same_passes_over_a_held_out_set_that_does_not_divide(tmp_path, rows):
    data = write_text(tmp_path, train=500, valid=300)
    chosen = settings(data=data, eval_sample=rows, micro_batch_size=2)
    alone, shared = (real_windows([[*b.held_out()] for b in ranks(n, chosen)]) for n in (1, 3))
    assert alone == shared
    assert len(set(map(tuple, shared))) == rows


def test_the_global_batch_is_the_same_at_any_world_size(tmp_path):
    chosen = settings(
        data=write_text(tmp_path, train=500, valid=300), batch_size=7, micro_batch_size=2
    )
    alone, shared = (real_windows([[*b.training(5)] for b in ranks(n, chosen)]) for n in (1, 3))
    assert alone == shared
    assert len(shared) == 7
    with pytest.raises(UsageError, match=r"recipe\.batch_size=8 or more"):
        ranks(8, chosen)[0].training(0)


def test_a_pipeline_gets_the_same_batch_in_at_least_one_pass_for_each_stage(tmp_path):
    data = write_text(tmp_path, train=500, valid=300)
    alone, piped = (
        settings(data=data, batch_size=3, micro_batch_size=2, pipeline_stages=n) for n in (1, 4)
    )
    passes = [[*each.training(5)] for each in ranks(8, piped)]
    assert [*map(len, passes)] == [4, 4]
    assert real_windows(passes) == real_windows([[*ranks(1, alone)[0].training(5)]])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ({"train": 500, "valid": 3}, "tokens to hold out, and a window takes 65"),
        ({"train": 50, "valid": 300}, "a batch takes 16.*recipe.batch_size"),
    ],
)
def test_too_little_text_is_refused(tmp_path, words, message):
    with pytest.raises(UsageError, match=message):
        prepare_corpus(settings(data=write_text(tmp_path, **words)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"micro_batch_size": 0}, "recipe.micro_batch_size must be a positive"),
        ({"eval_sample": 0}, "recipe.eval_sample must be a positive"),
        ({"ema_decay": 1.0}, "recipe.ema_decay must be at least 0 and below 1"),
        ({"pipeline_stages": 0}, "recipe.pipeline_stages must be a positive"),
        ({"pipeline_stages": 5}, "too few for 5 stages. Set recipe.pipeline_stages=4 or less"),
        ({"tensor_ranks": 3}, "does not divide the 4 heads.*one of 1, 2, 4"),
        ({"tensor_ranks": 2, "framework": "jax"}, "in JAX.*recipe.framework=torch"),
        ({"pipeline_stages": 2, "framework": "jax"}, "in JAX.*recipe.framework=torch"),
        ({"data": "nowhere"}, "no file or folder nowhere"),
    ],
)
def test_bad_settings_are_refused(changes, message):
    with pytest.raises(UsageError, match=message):
        settings(**changes).check()


def test_a_decay_of_zero_is_not_taken_for_the_default():
    assert settings(ema_decay=0.0).resolved_size().ema_decay == 0


@pytest.mark.parametrize(("framework", "other"), [("torch", "jax"), ("jax", "torch")])
def test_only_the_chosen_framework_must_be_installed(monkeypatch, framework, other):
    monkeypatch.setitem(sys.modules, other, None)
    settings(framework=framework).check()
    with pytest.raises(UsageError, match=rf"needs {other}.*elaunch\[{other}"):
        settings(framework=other).check()


def test_what_the_frameworks_share_imports_neither():
    code = (
        "import sys, elaunch.recipes.fsdp.evaluation; assert not {'jax', 'torch'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
