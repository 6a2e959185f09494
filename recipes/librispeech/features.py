"""Turn a waveform into log-mel features, and apply SpecAugment's masks to them."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from .audio import SAMPLE_RATE
from .sizes import Masking

MEL_BINS = 80
WINDOW = 400  # 25 ms
HOP = 160  # 10 ms
FFT_SIZE = 512

_HANN = np.hanning(WINDOW).astype(np.float32)


def log_mel(waveform: NDArray[np.float32]) -> NDArray[np.float32]:
    """Features of shape (frames, MEL_BINS), each bin with zero mean and unit variance.

    Normalising by utterance removes the recording's loudness and needs no pass over the corpus.
    """
    waveform = np.pad(waveform, (0, max(0, WINDOW - len(waveform))))
    frames = sliding_window_view(waveform, WINDOW)[::HOP] * _HANN
    power = np.abs(np.fft.rfft(frames, FFT_SIZE)).astype(np.float32) ** 2
    energies = np.log(power @ mel_filters() + 1e-6, dtype=np.float64)
    normalized = (energies - energies.mean(axis=0)) / (energies.std(axis=0) + 1e-5)
    return np.asarray(normalized, dtype=np.float32)


def count_frames(samples: int) -> int:
    """How many frames `log_mel` makes of a waveform."""
    return 1 + max(0, samples - WINDOW) // HOP


@cache
def mel_filters() -> NDArray[np.float32]:
    """Triangles of shape (FFT bins, MEL_BINS), evenly spaced on the HTK mel scale."""
    mels = 1127 * np.log1p(np.fft.rfftfreq(FFT_SIZE, 1 / SAMPLE_RATE) / 700)
    points, spacing = np.linspace(0, mels[-1], MEL_BINS + 2, retstep=True)
    distances = np.abs(mels[:, None] - points[1:-1]) / spacing
    return np.asarray(np.maximum(0, 1 - distances), dtype=np.float32)


def spec_augment(features: NDArray[np.float32], masking: Masking, seed: int) -> NDArray[np.float32]:
    """A copy with some frequency bands and time spans set to the mean. `seed` chooses them."""
    random = np.random.default_rng(seed)

    def span(extent: int, widest: int) -> slice:
        width = random.integers(widest + 1)
        start = random.integers(extent - width + 1)
        return slice(start, start + width)

    masked = features.copy()
    for _ in range(masking.bands):
        masked[:, span(MEL_BINS, masking.widest_band)] = 0
    for _ in range(masking.stretches):
        masked[span(len(features), int(masking.longest_stretch * len(features)))] = 0
    return masked
