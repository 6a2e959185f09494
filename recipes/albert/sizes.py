"""The model sizes, each with the training settings that suit it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Size:
    layers: int  # passes through the one shared layer
    width: int
    embedding_width: int
    heads: int
    vocabulary: int
    length: int  # of a row, in tokens
    batch_size: int
    micro_batch_size: int
    learning_rate: float
    warmup_steps: int


SIZES = {
    "tiny": Size(
        layers=2,
        width=96,
        embedding_width=48,
        heads=4,
        vocabulary=2048,
        length=48,
        batch_size=32,
        micro_batch_size=8,
        learning_rate=0.01,
        warmup_steps=100,
    ),
    # ALBERT-base.
    "reference": Size(
        layers=12,
        width=768,
        embedding_width=128,
        heads=12,
        vocabulary=30_000,
        length=512,
        batch_size=4096,
        micro_batch_size=16,
        learning_rate=0.00176,
        warmup_steps=3125,
    ),
}
