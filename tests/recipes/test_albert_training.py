"""ALBERT's parts, each against something independent."""

import json
import subprocess
import sys
from dataclasses import replace

import jax
import numpy as np
import optax
import pytest
import torch
import yaml
from safetensors import safe_open
from torch.nn.functional import cross_entropy

import elaunch
from compare import bits
from elaunch.recipes.albert.examples import NO_TARGET, Examples
from elaunch.recipes.albert.lamb import Lamb, lamb_for
from elaunch.recipes.albert.model import Albert
from elaunch.recipes.albert.precision import LossScaler, choose_precision
from elaunch.recipes.albert.settings import Settings
from elaunch.recipes.albert.sizes import SIZES
from elaunch.recipes.albert.sources import prepare_corpus
from elaunch.recipes.common.text.corpus import open_corpus
from elaunch.recipes.common.text.vocabulary import END, MASK, PAD, SPECIAL, START
from harness import ROOT, free_port, run_ranks, workload

SIZE = replace(SIZES["tiny"], layers=3, width=16, embedding_width=8, vocabulary=400)
CPU = torch.device("cpu")


def settings(**changes):
    defaults = yaml.safe_load((ROOT / "configs/recipe/albert.yaml").read_text())
    del defaults["entry"]
    return Settings(**defaults | changes)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module")
def examples(cache):
    corpus = open_corpus(None, SIZE.vocabulary, cache)
    return Examples(corpus.train, corpus.vocabulary, SIZE.length)


def test_lamb_agrees_with_optax():
    chance = np.random.default_rng(0)
    start = {
        "matrix": chance.normal(size=(5, 3)).astype(np.float32),
        "zeros": np.zeros((2, 2), np.float32),  # has no norm to rescale to
        "bias": chance.normal(size=4).astype(np.float32),
    }
    ours = torch.nn.ParameterDict({name: torch.tensor(value) for name, value in start.items()})
    optimizer = lamb_for(ours, 0.05, weight_decay=0.1)
    rules = {"lamb": optax.lamb(0.05, weight_decay=0.1), "adam": optax.adam(0.05, eps=1e-6)}
    reference = optax.partition(rules, {"matrix": "lamb", "zeros": "lamb", "bias": "adam"})

    @jax.jit
    def step(weights, state, gradients):
        updates, state = reference.update(gradients, state, weights)
        return optax.apply_updates(weights, updates), state

    theirs, state = start, reference.init(start)
    for _ in range(50):
        gradients = {name: chance.normal(size=v.shape).astype("f") for name, v in start.items()}
        theirs, state = step(theirs, state, gradients)
        for name, gradient in gradients.items():
            ours[name].grad = torch.tensor(gradient)
        optimizer.step()
    for name, weights in ours.items():
        np.testing.assert_allclose(weights.detach(), theirs[name], rtol=1e-4, atol=1e-6)
        assert np.abs(theirs[name] - start[name]).max() > 0.01


def test_lamb_leaves_weights_alone_that_have_no_gradient_or_one_of_zeros():
    unused, still = torch.ones(2, 2), torch.ones(2, 2)
    still.grad = torch.zeros(2, 2)
    Lamb([unused, still], 0.1).step()
    assert unused.tolist() == still.tolist() == [[1, 1], [1, 1]]


def test_rows_hide_whole_words_of_two_segments_in_either_order(examples):
    batch = examples.batch(range(600), seeds=range(600))
    shown, real = [], 0
    for row, (tokens, segments, places, targets, swapped) in enumerate(zip(*batch, strict=True)):
        places, targets = places[targets != NO_TARGET], targets[targets != NO_TARGET]
        original = tokens.copy()
        original[places] = targets
        first, second = examples.text.pair(row, 22)[:: -1 if swapped else 1]
        assert original[original != PAD].tolist() == [START, *first, END, *second, END]
        assert original[segments == 1].tolist() == [*second, END]
        assert targets.min() >= len(SPECIAL)
        for place, token in enumerate(original):
            if token >= len(SPECIAL) and not examples.vocabulary.pieces[token].startswith(b" "):
                assert (place in places) == (place - 1 in places)
        shown += zip(tokens[places] == MASK, tokens[places] == targets, strict=True)
        real += len(first) + len(second)
    assert len(shown) / real == pytest.approx(0.15, abs=0.01)
    assert np.mean(shown, axis=0) == pytest.approx([0.8, 0.1], abs=0.025)
    assert batch.swapped.mean() == pytest.approx(0.5, abs=0.06)


def test_text_without_spaces_still_has_hidden_tokens(tmp_path):
    (tmp_path / "a.txt").write_text("今日は朝から雨が降っていた。" * 9)
    corpus = open_corpus(str(tmp_path / "a.txt"), 260, str(tmp_path))
    assert Examples(corpus.train, corpus.vocabulary, 48).batch([0], [0]).target_count == 7


def test_padding_changes_no_prediction(examples):
    model, batch = Albert(SIZE), examples.batch([0], [0])
    tokens, segments, places = map(torch.from_numpy, batch[:3])
    before = model(tokens, segments, places)
    assert (tokens == PAD).any()
    torch.testing.assert_close(model(tokens, segments + (tokens == PAD), places), before)


@pytest.mark.slow
def test_a_step_is_the_same_at_any_world_size_and_accumulation(cache, tmp_path):
    # On 3 ranks, shares of 4, 3 and 3 rows take unequally many micro-batches of 3.
    asked = {"cache": cache, "size": vars(SIZE), "rows": 10, "step": 7, "micro": [1, 3, 10]}
    asked["ports"] = {world_size: free_port() for world_size in (1, 2, 3)}
    run_ranks(tmp_path, 1, workload("albert_step"), json.dumps(asked))
    groups = [
        [torch.load(tmp_path / f"{rank}-of-{size}.pt", weights_only=False) for rank in range(size)]
        for size in asked["ports"]
    ]

    batch, model = groups[0][0]["share"], Albert(SIZE)
    assert len({row.target_count for row in batch.split(1)}) > 1
    model.load_state_dict(groups[0][0]["weights"])
    tokens, segments, places, targets, swapped = map(torch.from_numpy, batch)
    words, order = model(tokens, segments, places)
    hidden = targets != NO_TARGET
    loss = cross_entropy(words[hidden], targets[hidden]) + cross_entropy(order, swapped)
    expected = torch.autograd.grad(loss, list(model.parameters()))

    for ranks in groups:
        for part, whole in enumerate(batch):
            assert np.array_equal(np.concatenate([rank["share"][part] for rank in ranks]), whole)
        for micro in asked["micro"]:
            losses, gradients = zip(*(rank["results"][micro] for rank in ranks), strict=True)
            assert np.mean(losses) == pytest.approx(loss.item())
            torch.testing.assert_close(gradients, [expected] * len(ranks), rtol=1e-4, atol=1e-6)


def test_tied_weights_are_stored_once_and_come_back_tied(tmp_path):
    model = Albert(SIZE)
    elaunch.save({"model": model}, str(tmp_path))
    stored = 0
    for path in tmp_path.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            stored += sum(file.get_tensor(name).numel() for name in file.keys())  # noqa: SIM118
    assert stored == sum(weights.numel() for weights in model.parameters())
    assert stored < sum(weights.numel() for weights in model.state_dict().values()) / 2

    filled = elaunch.load(str(tmp_path), {"model": Albert(SIZE)})["model"]
    for weights in (elaunch.load(str(tmp_path))["model"], filled.state_dict()):
        assert bits(dict(weights)) == bits(dict(model.state_dict()))
        assert weights["word_head.weight"].is_set_to(weights["words.weight"])
        assert weights["layers.2.key.weight"].is_set_to(weights["layers.0.key.weight"])
    assert filled.word_head.weight is filled.words.weight


@pytest.mark.drill
def test_the_reference_size_computes_what_the_albert_of_transformers_does(examples):
    from transformers import AlbertConfig, AlbertForPreTraining

    base = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072}
    config = AlbertConfig(**base, hidden_act="gelu", layer_norm_eps=1e-5)
    theirs, ours = AlbertForPreTraining(config).eval(), Albert(SIZES["reference"])
    layer = theirs.albert.encoder.albert_layer_groups[0].albert_layers[0]
    mine, attention, head = ours.layers[0], layer.attention, theirs.predictions
    for source, target in {
        ours.words: theirs.albert.embeddings.word_embeddings,
        ours.positions: theirs.albert.embeddings.position_embeddings,
        ours.segments: theirs.albert.embeddings.token_type_embeddings,
        ours.widen[1]: theirs.albert.encoder.embedding_hidden_mapping_in,
        mine.query: attention.query,
        mine.key: attention.key,
        mine.value: attention.value,
        mine.mix: attention.dense,
        mine.feed_forward[0]: layer.ffn,
        mine.feed_forward[2]: layer.ffn_output,
        ours.narrow[0]: head.dense,
        ours.order_head[0]: theirs.albert.pooler,
        ours.order_head[2]: theirs.sop_classifier.classifier,
    }.items():
        target.load_state_dict(source.state_dict())
    assert theirs.num_parameters() == sum(weights.numel() for weights in ours.parameters())

    batch = replace(examples, length=512).batch([3], [3])
    tokens, segments, places = map(torch.from_numpy, batch[:3])
    with torch.no_grad():
        output = theirs(tokens, attention_mask=tokens != PAD, token_type_ids=segments)
        expected = output.prediction_logits[:, places[0]], output.sop_logits
        torch.testing.assert_close(ours(tokens, segments, places), expected, rtol=0, atol=1e-4)


def test_a_loss_scale_is_restored_and_a_run_may_move_between_precisions(tmp_path):
    def restored(saved, precision):
        elaunch.save({"scaler": saved}, str(tmp_path))
        return elaunch.load(str(tmp_path), {"scaler": LossScaler(precision, CPU)})["scaler"]

    scaler = LossScaler(torch.float16, CPU)
    scaler.scale(torch.ones(()))
    scaler.update(new_scale=512.0)
    assert restored(scaler, torch.float16).get_scale() == 512
    assert restored(scaler, torch.bfloat16).get_scale() == 1
    assert restored(LossScaler(torch.bfloat16, CPU), torch.float16).get_scale() == 2**16


def test_precision_suits_the_device(monkeypatch):
    gpu = torch.device("cuda")
    assert choose_precision("auto", CPU) == torch.float32
    assert choose_precision("bf16", CPU) == torch.bfloat16
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: True)
    assert choose_precision("auto", gpu) == torch.bfloat16
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "V100")
    assert choose_precision("auto", gpu) == torch.float16
    with pytest.raises(elaunch.UsageError, match=r"V100.*recipe\.precision=fp16"):
        choose_precision("bf16", gpu)


@pytest.mark.parametrize(
    ("text", "message"),
    [("One.\n\nTwo.\n", "no document .* has two sentences"), ("A. B. C.", "recipe.batch_size=2")],
)
def test_text_with_too_few_pairs_is_refused(tmp_path, text, message):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(elaunch.UsageError, match=message):
        prepare_corpus(settings(data=str(tmp_path / "a.txt"), cache=str(tmp_path)))


@pytest.mark.parametrize(
    ("name", "value"),
    [("micro_batch_size", 0), ("loader_workers", -1), ("data", ""), ("data", "nowhere")],
)
def test_bad_settings_are_refused_by_name(name, value):
    with pytest.raises(elaunch.UsageError, match=f"recipe.{name}"):
        settings(**{name: value}).check()


def test_the_settings_load_without_numpy_or_a_framework():
    code = f"import sys, {Settings.__module__}; assert not {{'numpy', 'torch'}} & {{*sys.modules}}"
    subprocess.run([sys.executable, "-c", code], check=True)
