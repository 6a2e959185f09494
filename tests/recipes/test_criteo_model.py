"""The sharded table and the scores, against independent arithmetic."""

import contextlib
from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from scipy.special import expit
from sklearn.metrics import log_loss, roc_auc_score

from elaunch.recipes.common.jax_ranks import AXIS, by_rows, global_batch
from elaunch.recipes.criteo import table
from elaunch.recipes.criteo.evaluation import evaluate
from elaunch.recipes.criteo.features import Features, features_of
from elaunch.recipes.criteo.files import inspect_file
from elaunch.recipes.criteo.learner import Learner
from elaunch.recipes.criteo.model import DLRM
from elaunch.recipes.criteo.parsing import Clicks, parse
from elaunch.recipes.criteo.scoring import ScoreSums
from elaunch.recipes.criteo.sizes import SIZES
from elaunch.recipes.criteo.stream import one_pass
from elaunch.recipes.criteo.synthetic import day_of_clicks

SMALL = replace(SIZES["tiny"], bottom=(4,), top=(), batch_size=50)


def mesh_of(devices):
    return Mesh(np.array(jax.devices()[:devices]), (AXIS,))


@pytest.mark.parametrize(("centre", "spread"), [(-1, 1.5), (-7, 0.3), (0, 6)])
def test_log_loss_and_auc_agree_with_scikit_learn(centre, spread):
    random = np.random.default_rng(0)
    logits = random.normal(centre, spread, 100_000).astype(np.float32)
    labels = random.logistic(size=len(logits)) < logits
    sums = ScoreSums()
    for part in np.array_split(np.arange(len(logits)), 7):
        sums.add(labels[part], logits[part])
    assert sums.auc == pytest.approx(roc_auc_score(labels, logits), abs=5e-5)
    assert sums.log_loss == pytest.approx(log_loss(labels, expit(logits.astype(float))), rel=1e-9)


def test_ties_count_half_and_one_class_has_no_auc():
    labels, logits = np.array([0, 0, 0, 1, 1, 1]), np.array([-99.0, 0, 1, 0, 1, 99])
    sums = ScoreSums()
    sums.add(labels[:3], logits[:3])
    assert sums.auc is None
    sums.add(labels[3:], logits[3:])
    assert sums.auc == pytest.approx(roc_auc_score(labels, logits))


def test_the_same_value_in_another_column_gets_another_row():
    clicks = Clicks(np.zeros(1), np.array([[-3.0, 0, 3]]), np.full((1, 26), 7, np.uint64))
    features = features_of(clicks, 4_194_304)
    assert len(set(features.ids[0])) == 26
    assert features.dense[0] == pytest.approx([-np.log(4), 0, np.log(4)])


@pytest.mark.parametrize(("devices", "shards"), [(3, 3), (6, 2)])
def test_the_table_follows_row_wise_adagrad(monkeypatch, devices, shards):
    monkeypatch.setattr(table, "_ROW_MULTIPLE", shards)
    mesh, rows, random = mesh_of(devices), 11 * shards, np.random.default_rng(0)
    vectors, squares = random.normal(size=(rows, 4)), random.random(rows)
    ids = random.choice([0, 1, 10, 11, 12, rows - 1], (6, 3))
    gradients = random.normal(size=(6, 3, 4))

    @jax.jit
    def step(old, ids, gradients):
        return table.look_up(mesh, old, ids), table.update(mesh, old, ids, gradients, 0.1)

    old = jax.device_put(table.Table(vectors, squares), table.sharding(mesh, rows))
    found, new = step(old, *jax.device_put((ids, gradients), by_rows(mesh)))

    dense = np.zeros_like(vectors)
    np.add.at(dense, ids, gradients)
    squares = squares + (dense**2).mean(axis=1)
    assert new.vectors.addressable_shards[0].data.shape == (11, 4)
    np.testing.assert_allclose(found, vectors[ids], rtol=1e-6)
    np.testing.assert_allclose(new.squares, squares, rtol=1e-5)
    expected = vectors - 0.1 * dense / np.sqrt(squares)[:, None]
    np.testing.assert_allclose(new.vectors, expected, atol=1e-6)


@pytest.mark.slow
def test_a_reference_step_updates_its_shard_in_place_and_makes_nothing_of_its_size():
    size = replace(SIZES["reference"], batch_size=6, top=())
    learner = Learner(mesh_of(3), size, seed=0)
    share = Features(np.zeros(6, "f4"), np.zeros((6, 13), "f4"), np.zeros((6, 26), "i4"))
    step = learner.train.lower(learner.create.eval_shape(), *global_batch(learner.mesh, share, 6))
    memory = step.compile().memory_analysis()
    assert 2**31 / 3 < memory.alias_size_in_bytes < 1.05 * 2**31 / 3
    assert memory.temp_size_in_bytes < 4 << 20  # less than even Adagrad's sums for the shard


@pytest.mark.slow
def test_training_and_scores_are_those_of_the_plain_model_on_any_number_of_devices(tmp_path):
    (tmp_path / "day").write_bytes(day_of_clicks(0, 333))
    files = [inspect_file(tmp_path / "day")]
    data = features_of(parse(list(one_pass(files))), SMALL.table_rows)
    trained = []
    for devices in (1, 3):  # 3 do not divide the batch
        learner = Learner(mesh_of(devices), SMALL, seed=0)
        weights = learner.create()
        for start in (0, 50, 100):
            share = Features(*(column[start : start + 50] for column in data))
            weights, _ = learner.train(weights, *global_batch(learner.mesh, share, 50))
        trained.append(jax.device_get(weights))
    jax.tree.map(lambda one, three: np.testing.assert_allclose(one, three, atol=1e-5), *trained)
    assert set(np.flatnonzero(trained[1].table.squares)) == set(data.ids[:150].ravel())

    job = SimpleNamespace(rank=0, step=3, shard=range, phase=contextlib.nullcontext)
    sums = evaluate(job, learner, weights, files)
    logits = DLRM(SMALL).apply(trained[1].mlps, data.dense, trained[1].table.vectors[data.ids])
    assert sums.rows == 333
    assert sums.auc == pytest.approx(roc_auc_score(data.labels, logits), abs=2e-4)
    assert sums.log_loss == pytest.approx(log_loss(data.labels, expit(np.float64(logits))), 1e-5)
