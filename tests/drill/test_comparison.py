"""Two checkpoints are the same only if their trees are, however the files are laid out."""

import tracemalloc

import jax
import numpy as np
import pytest
import torch
from jax.sharding import NamedSharding, PartitionSpec

import elaunch
from elaunch.checkpoint import manifest
from elaunch.checkpoint.storage import open_folder
from elaunch.drill.comparison import StateDifference, compare


@pytest.fixture
def difference(tmp_path):
    def between(one, other):
        elaunch.save(one, tmp_path / "one")
        elaunch.save(other, tmp_path / "other")
        return compare(open_folder(tmp_path / "one"), open_folder(tmp_path / "other"))

    return between


def test_equal_trees_match_in_any_order(difference):
    tree = {"w": np.full(3, np.nan), "x": float("nan"), "set": {1, 9}, "empty": np.ones((0, 2))}
    assert difference(tree, dict(reversed(tree.items())) | {"set": {9, 1}}) is None


@pytest.mark.parametrize(
    ("one", "other", "leaf", "how"),
    [
        (np.zeros(4), np.array([0, 0.5, 0, -2]), "a", "2 of 4 values differ, by up to 2"),
        (np.zeros(2), np.array([0.0, -0.0]), "a", "1 of 2 values differs"),
        (np.array(1.0), np.array(np.nan), "a", "1 of 1 values differs, by up to inf"),
        (np.array(["x"]), np.array(["y"]), "a", "1 of 1 values differs"),
        (np.zeros(2), np.zeros(3), "a", "it is float64[3] instead of float64[2]"),
        (torch.ones(2).bfloat16(), torch.full((2,), 1.5).bfloat16(), "a", "by up to 0.5"),
        (1, True, "a", "it is True instead of 1"),
        ([1, 2], [1], "a/1", "it is absent instead of 2"),
        ({}, {"late": np.ones(1)}, "a/late", "it is an array instead of absent"),
        ({1: 0, "1": 0}, {1: 5, "1": 0}, "a/1", "it is 5 instead of 0"),
        ([1], (1,), "a", "it is a tuple instead of a list"),
        (elaunch.PerRank({"at": 3}), elaunch.PerRank({"at": 4}), "a/rank 0/at", "4 instead of 3"),
    ],
)
def test_a_difference_is_named_and_sized(difference, one, other, leaf, how):
    found = difference({"same": np.ones(2), "a": one}, {"same": np.ones(2), "a": other})
    assert (found.leaf, found.leaves) == (leaf, 1)
    assert found.how.endswith(how)


def test_the_first_leaf_is_named_and_all_are_counted(difference):
    def tree(value):
        return {
            "z": np.full(2, value),
            "rng": np.random.default_rng(0),
            "a": [value, np.array(value)],
        }

    assert difference(tree(1), tree(4)) == StateDifference(
        "z", "2 of 2 values differ, by up to 3", 3
    )


def test_shards_are_compared_by_their_values(difference, tmp_path):
    values = np.arange(48, dtype=np.float32).reshape(6, 8)
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("x",))

    def split(array, *axes):
        return {"w": jax.device_put(array, NamedSharding(mesh, PartitionSpec(*axes)))}

    assert difference(split(values, "x"), split(values, None, "x")) is None
    one, other = (manifest.read(open_folder(tmp_path / name)) for name in ("one", "other"))
    assert {shard.box for shard in one.shards["w"]} != {shard.box for shard in other.shards["w"]}
    changed = np.where(values == 47, np.float32(50), values)
    found = difference(split(values, "x"), split(changed, None, "x"))
    assert found == StateDifference("w", "1 of 48 values differs, by up to 3", 1)


def test_large_arrays_are_compared_in_bounded_memory(tmp_path):
    length = 32 << 20  # 128 MiB
    for name, value in (("one", 1), ("other", 2)):
        elaunch.save({"w": np.broadcast_to(np.float32(value), length)}, tmp_path / name)
    tracemalloc.start()
    try:
        found = compare(open_folder(tmp_path / "one"), open_folder(tmp_path / "other"))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert found.how == f"{length:,} of {length:,} values differ, by up to 1"
    assert peak < 64 << 20
