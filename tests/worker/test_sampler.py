"""The sampler's promises, for any size, batch, seed and world."""

import itertools
import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from elaunch import UsageError
from elaunch.worker.sampler import Sampler, indices, split


@st.composite
def setups(draw):
    size = draw(st.integers(1, 300))
    batch = draw(st.integers(max(1, size // 70), size))
    return size, batch, draw(st.integers(1, min(batch, 7))), draw(st.integers(-5, 2**70))


def sampler(size, batch, shard=(0, 1), seed=0, lengths=None, start=0):
    return Sampler(lambda: itertools.count(start), size, batch, lengths, seed, True, shard)


@given(setups(), st.integers(0, 3), st.booleans())
def test_an_epoch_visits_no_row_twice_and_leaves_out_less_than_a_batch(setup, epoch, bucketed):
    size, batch, _, seed = setup
    lengths = np.random.default_rng(size).integers(1, 50, size) if bucketed else None
    steps = size // batch
    drawn = sampler(size, batch, seed=seed, lengths=lengths, start=epoch * steps)
    rows = [row for rows in itertools.islice(drawn, steps) for row in rows]
    assert len(set(rows)) == len(rows) == steps * batch
    assert set(rows) <= set(range(size))


@given(setups(), st.integers(0, 10**9), st.booleans())
def test_the_global_batch_and_its_seeds_are_the_same_at_any_world_size(setup, step, bucketed):
    size, batch, world, seed = setup
    lengths = np.arange(size) % 13 if bucketed else None
    whole = sampler(size, batch, seed=seed, lengths=lengths).batch(step)
    shares = [sampler(size, batch, (r, world), seed, lengths).batch(step) for r in range(world)]
    assert [(r, r.seed) for share in shares for r in share] == [(r, r.seed) for r in whole]
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
    if not bucketed:
        assert indices(step, size, batch, seed, True, (0, 1)).tolist() == whole


@given(st.integers(0, 100), st.integers(1, 20))
def test_shards_cover_a_set_with_no_padding(size, world):
    assert [row for rank in range(world) for row in split(size, (rank, world))] == list(range(size))


def test_the_shuffle_is_even_and_new_in_each_epoch():
    orders = np.array([indices(epoch, 10, 10, 0, True, (0, 1)) for epoch in range(2000)])
    counts = np.array([np.bincount(orders[:, place], minlength=10) for place in range(10)])
    assert ((counts - 200) ** 2 / 200).sum() < 140  # chi-squared, 81 degrees of freedom
    assert indices(3, 10, 3, 0, False, (0, 1)).tolist() == [0, 1, 2]


def test_the_order_never_changes_between_releases():
    assert indices(7, 1000, 5, 3, True, (0, 1)).tolist() == [781, 840, 768, 877, 449]
    assert sampler(1000, 2, lengths=np.arange(1000) % 17).batch(40)[0].seed == 2429063991012425306


def test_memory_follows_the_batch_and_not_the_data():
    tracemalloc.start()
    rows = indices(10**6, 10**12, 256, 0, True, (0, 1))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(rows)) == 256
    assert peak < 100_000


def test_bucketing_cuts_the_padding():
    lengths = np.random.default_rng(0).integers(10, 1000, 4096)

    def padded(drawn):
        return sum(lengths[rows].max() * len(rows) for rows in itertools.islice(drawn, 256))

    assert padded(sampler(4096, 16, lengths=lengths)) < 1.05 * lengths.sum()
    assert padded(sampler(4096, 16)) > 1.5 * lengths.sum()


def test_a_row_keeps_its_seed_on_the_way_to_a_loader_worker():
    (row,) = sampler(1, 1).batch(0)
    assert pickle.loads(pickle.dumps(row)).seed == row.seed != sampler(1, 1).batch(1)[0].seed


@pytest.mark.parametrize(
    ("size", "batch", "shard"), [(5, 6, (0, 1)), (5, 2, (0, 3)), (5, 2, (2, 2))]
)
def test_an_impossible_batch_is_refused(size, batch, shard):
    with pytest.raises(UsageError):
        indices(0, size, batch, 0, True, shard)
