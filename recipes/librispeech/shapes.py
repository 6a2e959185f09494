"""The shapes that batches are padded to. JAX compiles the model once for each shape."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .corpus import Utterance
from .features import count_frames

# Convolution libraries make a plan for each input shape, so fewer shapes help torch too.
PAD_TO_MULTIPLE = 32
LEAST_SAVING = 0.1  # one more shape must save this share of all frames, to be worth a compile


@dataclass(frozen=True)
class Shape:
    frames: int
    characters: int


def round_up(frames: int) -> int:
    return frames + -frames % PAD_TO_MULTIPLE


def choose_shapes(utterances: Sequence[Utterance], at_most: int) -> list[Shape]:
    """The shape of the longest utterance, and those that save most padding. Smallest first."""
    lengths = [round_up(count_frames(utterance.samples)) for utterance in utterances]
    histogram = Counter(lengths)

    def padded_frames(limits: set[int]) -> int:
        return sum(
            count * min(limit for limit in limits if limit >= length)
            for length, count in histogram.items()
        )

    limits = {max(histogram)}
    while len(limits) < at_most:
        better = min((limits | {length} for length in sorted(histogram)), key=padded_frames)
        if padded_frames(better) > (1 - LEAST_SAVING) * padded_frames(limits):
            break
        limits = better

    def longest_text(limit: int) -> int:
        pairs = zip(utterances, lengths, strict=True)
        return max(len(utterance.text) for utterance, length in pairs if length <= limit)

    return [Shape(limit, longest_text(limit)) for limit in sorted(limits)]


def smallest_fit(shapes: list[Shape], utterances: Iterable[Utterance]) -> Shape:
    """The utterances must be among those that `shapes` was chosen from."""
    frames = count_frames(max(utterance.samples for utterance in utterances))
    return next(shape for shape in shapes if shape.frames >= frames)
