"""What a snapshot or a save moves from a device, with the CPU standing in for one."""

import collections
import dataclasses
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from test_snapshot_images import sealed, sealed_nodes, store
from threads import on_ranks

import elaunch
from elaunch.checkpoint import boxes, device_digests, saving, write_plan
from elaunch.checkpoint.finite import find_non_finite
from elaunch.checkpoint.flatten import flatten_tree
from elaunch.checkpoint.group import Group
from elaunch.checkpoint.storage import open_folder
from elaunch.frameworks.jax import device_blocks
from elaunch.frameworks.torch import arrays as torch_arrays
from elaunch.snapshots import copying

pytestmark = pytest.mark.usefixtures("on_devices")
frameworks = pytest.mark.parametrize("make", [torch.tensor, jnp.array], ids=["torch", "jax"])
LENGTH = 40_000  # two rows of a digest, and a part of one


def copied(tree):
    layout = copying.layout_of(flatten_tree(tree, 0), 1, 1, None)
    region = bytearray(layout.data_size)
    copying.copy(layout.placed, memoryview(region))
    return region


def weights(count=4):
    generator = np.random.default_rng(0)
    return {f"w{n}": generator.normal(size=LENGTH).astype(np.float32) for n in range(count)}


@pytest.fixture
def reads(monkeypatch):
    """The size of each read from a device."""
    sizes = []
    for kind in (torch_arrays.TorchDeviceBlock, device_blocks.JaxDeviceBlock):

        def counted(self, box, out, read=kind.read):
            sizes.append(out.nbytes)
            read(self, box, out)

        monkeypatch.setattr(kind, "read", counted)
    return sizes


@pytest.mark.parametrize("spec", [("x",), ()], ids=["sharded", "replicated"])
def test_all_devices_are_read_at_once_and_none_further_ahead(monkeypatch, spec):
    monkeypatch.setattr(device_blocks.JaxDeviceBlock, "largest_read", 1024)
    monkeypatch.setattr(device_blocks, "_SMALL_BYTES", 24)
    devices, values = jax.devices()[:4], np.arange(24 * 256, dtype=np.int32).reshape(24, 256)
    table = jax.device_put(values, NamedSharding(Mesh(devices, ("x",)), PartitionSpec(*spec)))
    flying, rounds, to_host = [], [], device_blocks._to_host

    def note_round():
        rounds.append(collections.Counter(flying))
        flying.clear()

    all_in_flight = threading.Barrier(12, note_round, timeout=60)

    def transfer(array):
        flying.append((*array.devices(), array.nbytes))
        all_in_flight.wait()
        return to_host(array)

    monkeypatch.setattr(device_blocks, "_to_host", transfer)
    region = copied(table)
    assert rounds == [{(device, 1024): 3 for device in devices}] * 2
    assert region == values.tobytes()


def test_reads_are_large_and_a_block_that_fits_in_one_needs_no_program(reads):
    small, large = jnp.ones((3, 1237, 5)), jnp.ones((9, 1 << 20))
    compiled = device_blocks._take._cache_size()
    copied(small)
    assert device_blocks._take._cache_size() == compiled
    copied(large)
    assert sorted(reads) == [small.nbytes, 4 << 20, 32 << 20]


@pytest.mark.parametrize("pins", [True, False], ids=["as a GPU", "as a TPU"])
def test_no_host_copy_stays_on_an_array(monkeypatch, pins):
    """int4 is the one kind of array that NumPy cannot view where it lies on the CPU."""
    monkeypatch.setattr(device_blocks, "_PINNED_ABOVE", 0)
    if not pins:
        monkeypatch.setattr(device_blocks, "_pinned_memory_of", lambda device: None)
    array = jnp.full(64, 3, jnp.int4)
    assert copied(array) == np.full(64, 3, jnp.int4).tobytes()
    assert array._npy_value is None
    np.asarray(array)
    assert array._npy_value is not None


def test_a_read_that_fails_on_its_thread_fails_the_snapshot(monkeypatch):
    monkeypatch.setattr(device_blocks, "_to_host", lambda array: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        copied(jnp.ones(4))


def piece_of(array):
    (piece,) = write_plan.plan_writes(flatten_tree(array, 0), 1).mine
    return piece


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float8_e5m2", "bfloat16", "int32", "float32"])
def test_torch_jax_and_the_host_summarize_alike(monkeypatch, dtype):
    monkeypatch.setattr(device_digests, "_SLAB", 30_000)
    values = np.random.default_rng(0).normal(0, 40, (3, 170, 190)).astype(jnp.dtype(dtype))
    if "float" in dtype:
        values[0, 5, 7], values[2, 169, 189] = -np.inf, np.nan
    data = memoryview(values.tobytes())
    tensor = torch.frombuffer(bytearray(data), dtype=getattr(torch, dtype)).view(values.shape)
    expected = device_digests.digest_on_host(data, boxes.whole(values.shape), values.itemsize)
    for array in (jnp.array(values), tensor, tensor.mT.contiguous().mT):
        piece = piece_of(array)
        assert device_digests.can_summarize(piece)
        assert device_digests.digests_of([piece]) == {piece: expected}
        assert device_digests.scan_non_finite([piece]).get("value", 0) == find_non_finite(
            data, dtype
        )


def swap(values, one, other):
    values[[one, other]] = values[[other, one]]


CHANGES = {
    "the last bit": lambda w: np.bitwise_xor.at(w.view(np.int32), LENGTH - 1, 1),
    "two signs": lambda w: np.negative.at(w, [0, 1]),
    "two elements swapped": lambda w: swap(w, 10, 11),
    "swapped between rows": lambda w: swap(w, 10, 10 + device_digests.ROW),
}


@frameworks
def test_a_first_snapshot_reads_the_state_once_however_many_ranks_hold_it(make, reads):
    sealed([jax.tree.map(make, weights())] * 8)
    assert sum(reads) == 4 * LENGTH * 4


@frameworks
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_first_snapshot_refuses_a_leaf_that_differs_on_any_rank(make, change):
    for rank in range(3):
        trees = [weights() for _ in range(3)]
        change(trees[rank]["w2"])
        with pytest.raises(elaunch.ReplicaMismatch, match=rf"rank {rank}\b.* at w2,"):
            sealed(jax.tree.map(make, trees))


def test_later_snapshots_come_to_every_leaf_whatever_their_period():
    trees = jax.tree.map(torch.tensor, [weights(), weights()])
    layout = copying.layout_of(flatten_tree(trees[0], 0), 2, 2, None)
    drawn = {
        step: {name for name, *_ in copying.replica_checks(layout, 1, step)}
        for step in range(0, 512, 8)
    }
    for name, leaf in trees[1].items():
        steps = [step for step, names in drawn.items() if name in names]
        assert 0 < len(steps) < 20
        trees[1][name] = leaf + 1
        with pytest.raises(elaunch.ReplicaMismatch, match=name):
            sealed_nodes(trees, 2, turn=1, step=steps[0])
        trees[1][name] = leaf


def test_ranks_on_different_nodes_compare_digests(tmp_path, monkeypatch, reads):
    def held_by_some(tree, rank):
        """Ranks 0 and 2 hold the array, and rank 1 holds nothing."""
        flat = flatten_tree(tree, rank)
        ((name, leaf),) = flat.leaves.items()
        leaf.blocks[0].holders = (0, 2)
        flat.leaves[name] = dataclasses.replace(leaf, blocks=[] if rank == 1 else leaf.blocks)
        return flat

    monkeypatch.setattr("test_snapshot_images.flatten_tree", held_by_some)
    ones = torch.ones(LENGTH)
    store(sealed_nodes([ones] * 3, 1), tmp_path / "alike")
    assert sum(reads) == ones.nbytes
    with pytest.raises(elaunch.ReplicaMismatch):
        store(sealed_nodes([ones, ones, ones + 1], 1), tmp_path / "unlike")


@pytest.fixture
def save_together(tmp_path):
    """Save with one thread for each rank. Returns the non-finite arrays that each rank found."""

    def save(trees):
        folder, non_finite = open_folder(tmp_path), []

        def as_rank(group):
            flat = flatten_tree(trees[group.rank], group.rank)
            saving.save_tree(flat, folder, "data", group, lambda _: None, non_finite.extend)

        try:
            on_ranks(len(trees), as_rank)
        finally:
            saving.discard(folder, "data")
        return non_finite

    return save


@frameworks
def test_a_direct_save_reads_the_state_once_and_still_finds_what_differs(
    make, reads, save_together
):
    trees = [weights() for _ in range(3)]
    for tree in trees:
        tree["w1"][7] = np.nan
    assert save_together(jax.tree.map(make, trees)) == [{"w1": 1}] * 3
    assert sum(reads) == 4 * LENGTH * 4
    CHANGES["two signs"](trees[2]["w3"])
    with pytest.raises(elaunch.ReplicaMismatch, match="w3"):
        save_together(jax.tree.map(make, trees))


@frameworks
def test_the_check_for_nan_reads_nothing(make, reads):
    tree = weights()
    tree["w1"][LENGTH - 1] = np.inf
    assert saving.scan_non_finite(flatten_tree(jax.tree.map(make, tree), 0), Group()) == {"w1": 2}
    assert not reads


@pytest.mark.parametrize("on_host", [0, 1])
@pytest.mark.parametrize("way", ["snapshot", "direct"])
def test_a_replica_on_the_host_is_compared_with_one_on_a_device(
    monkeypatch, save_together, way, on_host
):
    save, tensors = sealed if way == "snapshot" else save_together, [torch.ones(LENGTH)] * 2
    tensors[on_host] = torch.ones(LENGTH)
    monkeypatch.setattr(torch_arrays, "on_host", lambda tensor: tensor is tensors[on_host])
    save(tensors)
    tensors[on_host][9] = 0
    with pytest.raises(elaunch.ReplicaMismatch):
        save(tensors)
