"""The two decoders against each other, and against GPT-2 itself."""

import dataclasses
import math
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
from jax.sharding import Mesh

from elaunch.recipes.common.jax_ranks import AXIS
from elaunch.recipes.fsdp.sizes import SIZES
from elaunch.recipes.fsdp.with_jax import sharding
from elaunch.recipes.fsdp.with_jax.model import shapes
from elaunch.recipes.fsdp.with_torch.model import Decoder

SIZE = dataclasses.replace(SIZES["tiny"], width=16, heads=2, context=5, vocabulary=11)
WINDOWS = np.random.default_rng(0).integers(SIZE.vocabulary, size=(7, 6), dtype=np.int32)
INPUTS, TARGETS = (torch.from_numpy(part).long() for part in (WINDOWS[:, :-1], WINDOWS[:, 1:]))


@pytest.fixture
def model():
    """With large weights everywhere, so that each of them tells on the loss."""
    torch.manual_seed(0)
    made = Decoder(SIZE)
    for weight in made.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    return made


def in_jax(model, monkeypatch, devices, bfloat16=False):
    weights = model.state_dict()
    monkeypatch.setattr(sharding, "initial_value", lambda name, **_: weights[name].numpy())
    settings = SimpleNamespace(resolved_size=lambda: SIZE, seed=0, uses_bfloat16=lambda _: bfloat16)
    decoder = sharding.ShardedDecoder(settings, Mesh(np.array(jax.devices()[:devices]), (AXIS,)))
    return decoder, decoder.initial_weights()


def two_passes():
    """The seven windows, and a row of padding."""
    windows, parts = np.pad(WINDOWS, ((0, 1), (0, 0))), np.float32([1 / 7] * 7 + [0])
    return [(windows[:4], parts[:4]), (windows[4:], parts[4:])]


def test_sharded_jax_gives_torchs_loss_and_gradients_from_the_same_weights(model, monkeypatch):
    expected = model(INPUTS, TARGETS).mean()
    expected.backward()
    # Six devices do not divide the width, so they keep three copies of two shards.
    decoder, weights = in_jax(model, monkeypatch, devices=6)
    loss, gradients = decoder.loss_and_gradients(weights, two_passes())

    assert float(loss) == pytest.approx(expected.item(), rel=1e-5)
    by_name = gradients["ends"] | {
        f"blocks.{layer}.{name}": gradient
        for name, stack in gradients["blocks"].items()
        for layer, gradient in enumerate(np.asarray(stack))
    }
    assert by_name.keys() == model.state_dict().keys()
    for name, weight in model.named_parameters():
        np.testing.assert_allclose(by_name[name], weight.grad, atol=1e-5, err_msg=name)
    for array in jax.tree.leaves((weights, gradients)):
        assert {shard.data.size for shard in array.addressable_shards} == {array.size // 2}


@pytest.mark.slow
def test_bfloat16_in_jax_rounds_the_loss_a_little(model, monkeypatch):
    exact = model(INPUTS, TARGETS).mean().item()
    decoder, weights = in_jax(model, monkeypatch, devices=1, bfloat16=True)
    assert 1e-5 < abs(decoder.held_out_loss(weights, two_passes()) / exact - 1) < 2e-2


@pytest.mark.parametrize("stages", [2, 3, 4])
def test_the_stages_in_a_row_are_the_whole_model(model, stages):
    whole, x, names = model.state_dict(), INPUTS, []
    for number in range(stages):
        stage = Decoder(SIZE, number, stages)
        stage.load_state_dict({name: whole[name] for name in stage.state_dict()})
        assert stage.state_dict()
        x, names = stage(x, TARGETS), [*names, *stage.state_dict()]
    assert torch.equal(x, model(INPUTS, TARGETS))
    assert sorted(names) == sorted([*whole, "tokens.weight"])


def test_the_reference_size_has_as_many_weights_as_gpt2_small():
    size = SIZES["reference"]
    with torch.device("meta"):
        in_torch = sum(weight.numel() for weight in Decoder(size).parameters())
    ends, block = (sum(map(math.prod, part.values())) for part in shapes(size).values())
    assert in_torch == ends + size.layers * block == 124_439_808


@pytest.mark.drill
def test_the_decoder_gives_the_loss_of_transformers_gpt2(model):
    from transformers import GPT2Config, GPT2LMHeadModel

    shape = {"n_embd": SIZE.width, "n_layer": SIZE.layers, "n_head": SIZE.heads}
    gpt2 = GPT2LMHeadModel(
        GPT2Config(vocab_size=SIZE.vocabulary, n_positions=SIZE.context, **shape)
    ).eval()
    with torch.no_grad():
        # Both define their weights in the same order, but GPT-2 transposes its blocks' matrices.
        for (name, ours), theirs in zip(model.named_parameters(), gpt2.parameters(), strict=True):
            theirs.copy_(ours.t() if name.startswith("blocks") else ours)
    expected = torch.nn.functional.cross_entropy(gpt2(INPUTS).logits.mT, TARGETS)
    assert model(INPUTS, TARGETS).mean().item() == pytest.approx(expected.item(), rel=1e-5)
