"""The model sizes, each with the training settings that suit it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Size:
    layers: int
    width: int
    heads: int
    context: int  # tokens in a window
    vocabulary: int
    batch_size: int
    learning_rate: float
    warmup_steps: int
    ema_decay: float


SIZES = {
    "tiny": Size(
        layers=2,
        width=96,
        heads=4,
        context=64,
        vocabulary=1024,
        batch_size=16,
        learning_rate=4e-3,
        warmup_steps=50,
        ema_decay=0.95,
    ),
    # GPT-2 small.
    "reference": Size(
        layers=12,
        width=768,
        heads=12,
        context=1024,
        vocabulary=50257,
        batch_size=512,
        learning_rate=6e-4,
        warmup_steps=2000,
        ema_decay=0.999,
    ),
}
