"""Turn sentence pairs into rows with masked words. A row depends only on its number and seed."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from elaunch.recipes.common.text.tokens import Text
from elaunch.recipes.common.text.vocabulary import END, MASK, PAD, SPECIAL, START, Vocabulary

HIDDEN_SHARE = 0.15  # of a row's tokens
NO_TARGET = -1
_SPANS = (1, 2, 3)  # words hidden together; a span of n words has weight 1 / n


class Batch(NamedTuple):
    """NumPy arrays: a DataLoader sends tensors through /dev/shm, which is small in containers."""

    tokens: NDArray[Any]  # [rows, length]: START, a segment, END, the other, END, then PAD
    segments: NDArray[Any]  # [rows, length]: 1 in the second segment
    places: NDArray[Any]  # [rows, most hidden]: where tokens are hidden
    targets: NDArray[Any]  # [rows, most hidden]: the original tokens, then NO_TARGET
    swapped: NDArray[Any]  # [rows]: 1 if the later segment comes first

    @property
    def rows(self) -> int:
        return len(self.tokens)

    @property
    def target_count(self) -> int:
        return int((self.targets != NO_TARGET).sum())

    def split(self, most_rows: int) -> list["Batch"]:
        starts = range(0, self.rows, most_rows)
        return [Batch(*(part[start : start + most_rows] for part in self)) for start in starts]


@dataclass(frozen=True)
class Examples:
    text: Text
    vocabulary: Vocabulary
    length: int

    def __len__(self) -> int:
        return self.text.pair_count()

    def batch(self, rows: Sequence[int], seeds: Sequence[int]) -> Batch:
        made = [self._row(row, random.Random(seed)) for row, seed in zip(rows, seeds, strict=True)]
        return Batch(*(np.array(part, np.int64) for part in zip(*made, strict=True)))

    def _row(self, row: int, rng: random.Random) -> tuple[Any, ...]:
        first, second = self.text.pair(row, longest=(self.length - 3) // 2)
        if swapped := rng.random() < 0.5:
            first, second = second, first
        tokens = [START, *first.tolist(), END, *second.tolist(), END]
        segments = [0] * (len(first) + 2) + [1] * (len(second) + 1)

        places = self._places_to_hide(tokens, rng)
        targets = [tokens[place] for place in places]
        for place in places:
            # As in BERT: 80% become MASK, 10% become a random token, and 10% are unchanged.
            if (draw := rng.random()) < 0.8:
                tokens[place] = MASK
            elif draw < 0.9:
                tokens[place] = rng.randrange(len(SPECIAL), len(self.vocabulary))

        most_hidden = _to_hide(self.length)
        return (
            _padded(tokens, self.length, PAD),
            _padded(segments, self.length, 0),
            _padded(places, most_hidden, 0),
            _padded(targets, most_hidden, NO_TARGET),
            swapped,
        )

    def _places_to_hide(self, tokens: list[int], rng: random.Random) -> list[int]:
        """Short spans of whole words, because the rest of a word would reveal a hidden piece."""
        wanted, words = _to_hide(len(tokens)), self._words(tokens)
        hidden: set[int] = set()
        for start in rng.sample(range(len(words)), len(words)):
            (span,) = rng.choices(_SPANS, weights=[1 / n for n in _SPANS])
            for word in words[start : start + span]:
                if len(hidden) + len(word) > wanted:
                    break
                hidden.update(word)
            if len(hidden) == wanted:
                break
        # In a language written without spaces, every word may be too long. Hide single tokens then.
        return sorted(hidden or rng.sample([place for word in words for place in word], wanted))

    def _words(self, tokens: list[int]) -> list[range]:
        pieces = self.vocabulary.pieces
        edges = [n for n, token in enumerate(tokens) if token == END or pieces[token][:1] == b" "]
        return [range(start, stop) for start, stop in pairwise(edges) if tokens[start] != END]


def _to_hide(length: int) -> int:
    return max(1, round((length - 3) * HIDDEN_SHARE))


def _padded(values: list[int], length: int, filler: int) -> list[int]:
    return values + [filler] * (length - len(values))
