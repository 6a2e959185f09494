"""The model sizes, each with the training settings that suit it."""

from dataclasses import dataclass

BETAS = (0.9, 0.98)  # decay rates of the first and second moments, for both optimizers


@dataclass(frozen=True)
class Masking:
    """How much SpecAugment masks: bands of frequency, and stretches of time."""

    bands: int
    widest_band: int  # in mel bins
    stretches: int
    longest_stretch: float  # as a share of the utterance


@dataclass(frozen=True)
class Size:
    layers: int
    width: int
    heads: int
    kernel: int
    subsampling_channels: int
    dropout: float
    masking: Masking
    batch_size: int
    learning_rate: float
    warmup_steps: int
    shampoo_block: int  # the longest side of a block


SIZES = {
    "tiny": Size(
        layers=2,
        width=96,
        heads=4,
        kernel=9,
        subsampling_channels=16,
        dropout=0.0,
        masking=Masking(bands=2, widest_band=15, stretches=2, longest_stretch=0.025),
        batch_size=8,
        learning_rate=3e-3,
        warmup_steps=100,
        shampoo_block=96,
    ),
    "small": Size(
        layers=4,
        width=256,
        heads=4,
        kernel=9,
        subsampling_channels=64,
        dropout=0.1,
        masking=Masking(bands=2, widest_band=27, stretches=5, longest_stretch=0.05),
        batch_size=32,
        learning_rate=1e-3,
        warmup_steps=1000,
        shampoo_block=256,
    ),
    # The encoder's dimensions and the batch of the MLCommons AlgoPerf workload.
    "reference": Size(
        layers=4,
        width=512,
        heads=8,
        kernel=5,
        subsampling_channels=512,
        dropout=0.1,
        masking=Masking(bands=2, widest_band=27, stretches=10, longest_stretch=0.05),
        batch_size=256,
        learning_rate=1e-3,
        warmup_steps=5000,
        shampoo_block=1024,
    ),
}
