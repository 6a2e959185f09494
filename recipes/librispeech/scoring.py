"""Word and character error rates."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Errors:
    """Counts, not rates, so that the shares of several ranks can be added up."""

    word_edits: int
    words: int
    character_edits: int
    characters: int

    @property
    def wer(self) -> float:
        return self.word_edits / self.words

    @property
    def cer(self) -> float:
        return self.character_edits / self.characters


def count_errors(pairs: Iterable[tuple[str, str]]) -> Errors:
    """Score (reference, hypothesis) pairs. The spaces between words count as characters."""
    word_edits = words = character_edits = characters = 0
    for reference, hypothesis in pairs:
        word_edits += edit_distance(reference.split(), hypothesis.split())
        words += len(reference.split())
        character_edits += edit_distance(reference, hypothesis)
        characters += len(reference)
    return Errors(word_edits, words, character_edits, characters)


def edit_distance(reference: Sequence[str], hypothesis: Sequence[str]) -> int:
    """The Levenshtein distance, computed a row of its table at a time."""
    heard = np.array(list(hypothesis), dtype=str)
    columns = np.arange(len(heard) + 1)
    row = columns
    for token in reference:
        best = row + 1  # by a deletion
        best[1:] = np.minimum(best[1:], row[:-1] + (heard != token))  # by a match or substitution
        row = np.minimum.accumulate(best - columns) + columns  # by insertions after either
    return int(row[-1])
