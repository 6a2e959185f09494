"""The Conformer in Flax against the one in torch, and the batches that it is fed."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
from flax.traverse_util import unflatten_dict
from jax.sharding import Mesh

from elaunch import UsageError
from elaunch.recipes.common import jax_ranks
from elaunch.recipes.librispeech.batches import load_batch
from elaunch.recipes.librispeech.corpus import Utterance, read_split
from elaunch.recipes.librispeech.features import count_frames, log_mel
from elaunch.recipes.librispeech.shapes import Shape, choose_shapes, smallest_fit
from elaunch.recipes.librispeech.sizes import SIZES
from elaunch.recipes.librispeech.synthetic import write_speaker
from elaunch.recipes.librispeech.with_jax import model as in_jax
from elaunch.recipes.librispeech.with_jax.loader import training_batches
from elaunch.recipes.librispeech.with_jax.parallel import summed_over_devices
from elaunch.recipes.librispeech.with_torch import model as in_torch
from elaunch.worker.sampler import Sampler

CPU = torch.device("cpu")
FLAX_NAMES = {
    "blocks.": "block_",
    "convolutions.": "convolution_",
    "forward.0": "forward.norm",
    "forward.1": "forward.hidden",
    "forward.3": "forward.output",
    "gate.0": "gate_norm",
    "gate.1": "gate",
    "output.0": "output_norm",
    "output.2": "output",
}


def for_flax(named_tensors):
    flat = {}
    for name, tensor in named_tensors:
        for theirs, ours in FLAX_NAMES.items():
            name = name.replace(theirs, ours)
        array = tensor.detach().numpy()
        if array.ndim > 1:  # from (outputs, inputs, *window) to (*window, inputs, outputs)
            array = np.moveaxis(array, (0, 1), (-1, -2))
        name = name.replace("weight", "kernel" if array.ndim > 1 else "scale")
        flat[name] = array.squeeze() if "depthwise" in name else array
    return unflatten_dict(flat, sep=".")


def torch_model(size):
    torch.manual_seed(0)
    model = in_torch.Conformer(size).eval()
    for weight in model.parameters():
        weight.data += 0.02 * torch.randn_like(weight)  # or all LayerNorms would be alike
    return model


@pytest.fixture(scope="module")
def utterances(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speech")
    write_speaker(folder / "train", speaker=1, utterances=4)
    return read_split(folder / "train", folder / "cache")


@pytest.mark.parametrize("name", ["tiny", pytest.param("reference", marks=pytest.mark.drill)])
def test_both_conformers_give_the_same_loss_from_the_same_weights(name, utterances):
    # A doubled letter takes a blank, so the first of these just fits and the second does not.
    frames = (count_frames(utterances[0].samples) + 3) // 4
    texts = ("A" * ((frames + 1) // 2), "A" * ((frames + 1) // 2 + 1))
    rows = utterances[:3] + [replace(utterances[0], text=text) for text in texts]
    model = torch_model(SIZES[name])
    expected = in_torch.ctc_losses(model, load_batch(rows), CPU).detach().numpy()

    padded = load_batch(rows, shape=Shape(frames=448, characters=70))
    padded = jax.tree.map(lambda array: np.concatenate([array, 0 * array[:1]]), padded)
    losses = jax.jit(partial(in_jax.ctc_losses, in_jax.Conformer(SIZES[name])))
    found = losses(for_flax(model.named_parameters()), padded)
    assert (expected > 0).tolist() == [True, True, True, True, False]
    np.testing.assert_allclose(found, [*expected, 0], rtol=1e-5)


@pytest.mark.drill
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.1)])
def test_both_give_the_same_gradients_with_rows_shared_unevenly(utterances, dtype, tolerance):
    model, batch = torch_model(SIZES["tiny"]), load_batch(utterances)
    in_torch.ctc_losses(model, batch, CPU).sum().backward()
    expected = for_flax((name, weight.grad) for name, weight in model.named_parameters())

    def loss(weights, step, batch, row_weights):
        flax_model = in_jax.Conformer(SIZES["tiny"], dtype)
        return (in_jax.ctc_losses(flax_model, weights, batch) * row_weights).sum()

    mesh = Mesh(np.array(jax.devices()[:3]), jax_ranks.AXIS)
    shared = jax_ranks.global_batch(mesh, batch, len(utterances))
    gradients = jax.jit(summed_over_devices(mesh, jax.grad(loss)))
    found = gradients(for_flax(model.named_parameters()), 0, *shared)
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert np.linalg.norm(ours - theirs) < tolerance * np.linalg.norm(theirs)


def test_the_first_weights_are_spread_as_in_torch():
    size = replace(SIZES["tiny"], layers=1)
    ours = in_jax.initial_weights(in_jax.Conformer(size), seed=0)
    theirs = for_flax(in_torch.Conformer(size).named_parameters())

    def compare(path, ours, theirs):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if path[-1].key != "bias":
            assert np.abs(ours).max() == pytest.approx(np.abs(theirs).max(), rel=0.15)

    jax.tree.map_with_path(compare, ours, theirs)


@pytest.mark.parametrize("samples", [1, 400, 559, 560, 16_000])
def test_frames_are_counted_without_reading_the_audio(samples):
    assert count_frames(samples) == len(log_mel(np.zeros(samples, np.float32)))


def lasting(frames, text="A"):
    return Utterance("", text, 240 + 160 * frames)


def test_shapes_are_added_only_where_they_save_much_padding():
    rows = [lasting(90, "ABC")] * 50 + [lasting(120)] + [lasting(300, "ABCDE")] * 50
    rows.append(lasting(1000, "AB"))
    shapes = choose_shapes(rows, at_most=9)
    assert shapes == [Shape(96, 3), Shape(320, 5), Shape(1024, 5)]
    assert choose_shapes(rows, at_most=2) == shapes[1:]
    assert smallest_fit(shapes, [lasting(96), lasting(5)]) == shapes[0]
    assert smallest_fit(shapes, [lasting(97), lasting(5)]) == shapes[1]


def test_audio_that_outgrew_its_cached_length_is_named(utterances):
    with pytest.raises(UsageError, match=r"1-1-0000\.flac has grown"):
        load_batch(utterances[:1], shape=Shape(frames=32, characters=70))


def test_ranks_agree_on_the_shape_and_together_load_the_batch_of_one_rank(utterances):
    rows = [replace(row, samples=row.samples * n) for n, row in enumerate(utterances, start=1)]

    def batches(rank, world_size, threads):
        def sampler(size, batch_size, lengths, seed, shard=(rank, world_size)):
            return Sampler(lambda: range(4), size, batch_size, lengths, seed, True, shard)

        job = SimpleNamespace(sampler=sampler)
        return list(training_batches(job, rows, 2, 0, SIZES["tiny"].masking, threads))

    alone = batches(0, 1, threads=0)
    assert len({batch.features.shape for batch in alone}) == 2
    for whole, *shares in zip(alone, batches(0, 2, 0), batches(1, 2, 2), strict=True):
        for array, *parts in zip(whole, *shares, strict=True):
            assert np.array_equal(array, np.concatenate(parts))


@pytest.mark.parametrize("rows", [0, 7])
def test_a_share_is_padded_with_rows_that_weigh_nothing(rows):
    share = np.arange(1, rows + 1)
    batch, weights = jax_ranks.global_batch(jax_ranks.device_mesh(), share, batch_size=7)
    assert [shard.data.shape for shard in batch.addressable_shards] == [(2,)] * 6
    assert jax_ranks.own_rows(batch).tolist() == [*share, *[0] * (12 - rows)]
    assert weights.tolist() == [1] * rows + [0] * (12 - rows)


def test_sums_over_ranks_keep_all_64_bits():
    assert jax_ranks.sum_over_ranks([2**40 + 1, 3]).tolist() == [2**40 + 1, 3]
    assert jax_ranks.gather_over_ranks(0.1).tolist() == [0.1]
