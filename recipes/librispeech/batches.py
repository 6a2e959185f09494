"""Turn utterances into padded NumPy batches."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from elaunch import UsageError

from .audio import read_audio
from .corpus import Utterance
from .features import MEL_BINS, log_mel, spec_augment
from .shapes import Shape, round_up
from .sizes import Masking
from .text import encode


class Batch(NamedTuple):  # a tuple, which JAX takes as a tree of arrays
    features: NDArray[np.float32]  # (rows, frames, MEL_BINS), padded with zeros
    frame_counts: NDArray[np.int64]
    labels: NDArray[np.int64]  # (rows, characters), padded with zeros
    label_counts: NDArray[np.int64]


def load_batch(
    utterances: Sequence[Utterance],
    masking: Masking | None = None,
    seeds: Sequence[int] = (),
    shape: Shape | None = None,
) -> Batch:
    """Read the utterances, and pad them to `shape` or else to the longest.

    With `masking`, each is augmented from its own seed.
    """
    spectra = [log_mel(read_audio(utterance.path)) for utterance in utterances]
    if masking is not None:
        spectra = [
            spec_augment(spectrum, masking, seed)
            for spectrum, seed in zip(spectra, seeds, strict=True)
        ]
    frame_counts = np.array([len(spectrum) for spectrum in spectra], np.int64)
    label_counts = np.array([len(utterance.text) for utterance in utterances], np.int64)
    shape = shape or Shape(round_up(frame_counts.max()), label_counts.max())
    features = np.zeros((len(utterances), shape.frames, MEL_BINS), np.float32)
    labels = np.zeros((len(utterances), shape.characters), np.int64)
    for row, (spectrum, utterance) in enumerate(zip(spectra, utterances, strict=True)):
        if len(spectrum) > shape.frames:
            raise UsageError(
                f"{utterance.path} has grown since its length was cached. "
                "Run `touch` on its folder, and then the same command."
            )
        features[row, : len(spectrum)] = spectrum
        labels[row, : len(utterance.text)] = encode(utterance.text)
    return Batch(features, frame_counts, labels, label_counts)
