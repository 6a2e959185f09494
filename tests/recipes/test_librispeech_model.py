"""The Conformer, its loss, its schedule and its evaluation."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from elaunch.recipes.common.schedule import learning_rate
from elaunch.recipes.librispeech.batches import load_batch
from elaunch.recipes.librispeech.corpus import read_split
from elaunch.recipes.librispeech.evaluation import spread
from elaunch.recipes.librispeech.sizes import SIZES
from elaunch.recipes.librispeech.synthetic import write_speaker
from elaunch.recipes.librispeech.with_torch.model import Conformer, ctc_losses
from elaunch.recipes.librispeech.with_torch.transcriber import Transcriber

CPU = torch.device("cpu")


def transcribe(model, utterances):
    return Transcriber(SimpleNamespace(shard=range, device=CPU), model).transcribe(utterances)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Conformer(SIZES["tiny"])


@pytest.fixture
def utterances(tmp_path):
    write_speaker(tmp_path / "train", speaker=1, utterances=3)
    return read_split(tmp_path / "train", tmp_path / "cache")


@pytest.mark.parametrize("frames", [1, 40, 41, 42, 43])
def test_neither_padding_nor_other_rows_change_an_output(model, frames):
    features = torch.randn(2, 96, 80)
    alone, _ = model(features[:1, :frames], torch.tensor([frames]))
    together, counts = model(features, torch.tensor([frames, 96]))
    assert counts.tolist() == [alone.shape[1], 24]
    torch.testing.assert_close(together[:1, : counts[0]], alone, atol=1e-5, rtol=1e-4)


def test_a_rows_loss_does_not_depend_on_how_the_batch_is_shared(model, utterances):
    apart = [ctc_losses(model, load_batch([utterance]), CPU) for utterance in utterances]
    torch.testing.assert_close(ctc_losses(model, load_batch(utterances), CPU), torch.cat(apart))


@pytest.mark.parametrize("name", SIZES)
def test_every_weight_of_every_size_gets_a_gradient(name, utterances):
    model = Conformer(SIZES[name])
    ctc_losses(model, load_batch(utterances[:1]), CPU).sum().backward()
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in model.parameters())


def test_a_transcript_too_long_for_its_audio_counts_for_nothing(model, utterances):
    loss = ctc_losses(model, load_batch([replace(utterances[0], text="AB" * 500)]), CPU).sum()
    loss.backward()
    assert loss == 0
    assert not any(weight.grad.any() for weight in model.parameters())


@pytest.mark.drill
def test_the_model_learns_to_transcribe_an_utterance(model, utterances):
    batch = load_batch(utterances[:1])
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(60):
        optimizer.zero_grad()
        ctc_losses(model, batch, CPU).sum().backward()
        optimizer.step()
    assert transcribe(model, utterances[:1]) == [(utterances[0].text, utterances[0].text)]


def test_transcribing_leaves_training_undisturbed(utterances):
    model = Conformer(replace(SIZES["tiny"], dropout=0.5))
    random_state = torch.get_rng_state()
    assert len(transcribe(model, utterances)) == 3
    assert transcribe(model, []) == []
    assert torch.equal(torch.get_rng_state(), random_state)
    assert model.training
    assert not list(model.buffers())


def test_a_sample_covers_the_set_and_repeats_nothing():
    assert spread(list(range(10)), 4) == [0, 2, 5, 7]
    assert spread(list(range(3)), 64) == [0, 1, 2]


def test_the_learning_rate_warms_up_and_then_decays():
    rates = [learning_rate(step, 2.0, 100) for step in (0, 49, 99, 399)]
    assert rates == pytest.approx([0.02, 1.0, 2.0, 1.0])
