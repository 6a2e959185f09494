"""Turn utterances into padded NumPy batches."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .audio import read_audio
from .corpus import Utterance
from .features import MEL_BINS, log_mel, spec_augment
from .sizes import Masking
from .text import encode

# Convolution libraries plan anew for each input shape, so keep the shapes few.
PAD_TO_MULTIPLE = 32


@dataclass(frozen=True)
class Batch:
    features: NDArray[np.float32]  # (rows, frames, MEL_BINS), padded with zeros
    frame_counts: NDArray[np.int64]
    labels: NDArray[np.int64]  # (rows, characters), padded with zeros
    label_counts: NDArray[np.int64]


def load_batch(
    utterances: Sequence[Utterance], masking: Masking | None = None, seeds: Sequence[int] = ()
) -> Batch:
    """Read and pad the utterances. With `masking`, each is augmented from its own seed."""
    spectra = [log_mel(read_audio(utterance.path)) for utterance in utterances]
    if masking is not None:
        spectra = [
            spec_augment(spectrum, masking, seed)
            for spectrum, seed in zip(spectra, seeds, strict=True)
        ]
    frame_counts = np.array([len(spectrum) for spectrum in spectra])
    label_counts = np.array([len(utterance.text) for utterance in utterances])
    frames = frame_counts.max() + -frame_counts.max() % PAD_TO_MULTIPLE
    features = np.zeros((len(utterances), frames, MEL_BINS), np.float32)
    labels = np.zeros((len(utterances), label_counts.max()), np.int64)
    for row, (spectrum, utterance) in enumerate(zip(spectra, utterances, strict=True)):
        features[row, : len(spectrum)] = spectrum
        labels[row, : len(utterance.text)] = encode(utterance.text)
    return Batch(features, frame_counts, labels, label_counts)
