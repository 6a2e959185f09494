"""Log-mel features, SpecAugment, and the synthetic speech that they are tried on."""

import numpy as np
import pytest
import torch

from elaunch.recipes.librispeech.features import log_mel, mel_filters, spec_augment
from elaunch.recipes.librispeech.sizes import Masking
from elaunch.recipes.librispeech.synthetic import SPEAKERS, write_speaker


def noise(samples):
    return np.random.default_rng(0).normal(0, 0.1, samples).astype(np.float32)


def test_features_agree_with_torchs_fourier_transform():
    waveform = noise(16_000)
    # torch centres the 400-sample window in its 512-sample frame.
    padded = torch.from_numpy(np.pad(waveform, 56))
    window = torch.hann_window(400, periodic=False)
    spectrum = torch.stft(padded, 512, 160, 400, window, center=False, return_complex=True)
    energies = np.log(spectrum.abs().square().T.numpy() @ mel_filters() + 1e-6)
    expected = (energies - energies.mean(axis=0)) / energies.std(axis=0)
    assert log_mel(waveform).shape == (98, 80)
    np.testing.assert_allclose(log_mel(waveform), expected, atol=1e-3)


@pytest.mark.parametrize("hertz", [250, 1000, 4000, 7500])
def test_a_frequency_falls_into_its_mel_bin(hertz):
    expected = 81 * np.log10(1 + hertz / 700) / np.log10(1 + 8000 / 700) - 1
    assert mel_filters()[hertz * 512 // 16_000].argmax() == round(expected)


def test_no_mel_bin_is_empty():
    assert mel_filters().sum(axis=0).min() > 0


@pytest.mark.parametrize(
    "waveform", [np.zeros(8000, np.float32), noise(10)], ids=["silent", "short"]
)
def test_degenerate_audio_gives_features_of_zero(waveform):
    features = log_mel(waveform)
    assert len(features) > 0
    np.testing.assert_allclose(features, 0, atol=1e-6)


def test_spec_augment_masks_whole_bands_and_stretches_chosen_by_the_seed():
    features = np.ones((400, 80), np.float32)
    masking = Masking(bands=2, widest_band=10, stretches=3, longest_stretch=0.05)
    masked = spec_augment(features, masking, seed=2**62)
    stretches, bands = ~masked.any(axis=1), ~masked.any(axis=0)
    assert 0 < bands.sum() <= 20
    assert 0 < stretches.sum() <= 60
    assert np.array_equal(masked == 0, stretches[:, None] | bands)
    assert np.array_equal(masked, spec_augment(features, masking, seed=2**62))
    assert not np.array_equal(masked, spec_augment(features, masking, seed=1))
    assert features.all()


def test_a_synthetic_speaker_is_the_same_every_time_and_unlike_the_next(tmp_path):
    def generated(split, speaker):
        write_speaker(tmp_path / split, speaker, utterances=2)
        return [path.read_bytes() for path in sorted((tmp_path / split).glob("*/*/*"))]

    first = generated("first", speaker=1)
    assert len(first) == 3
    assert generated("again", speaker=1) == first
    assert not set(generated("other", speaker=2)) & set(first)


def test_the_held_out_synthetic_voices_are_not_trained_on():
    assert not set(SPEAKERS["train-synthetic"]) & set(SPEAKERS["dev-synthetic"])
