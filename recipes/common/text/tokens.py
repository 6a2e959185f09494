"""Tokenised text on disk: writing it as a stream, and reading any part of it by number."""

import bisect
import functools
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .vocabulary import END

Tokens = NDArray[np.int32]

TOKENS_FILE = "tokens.uint16"
# For each pair of consecutive sentences in a document: the offsets of its start, middle and end.
PAIRS_FILE = "pairs.int64"


@dataclass(frozen=True)
class Writer:
    tokens: BinaryIO
    pairs: BinaryIO
    encode: Callable[[str], list[int]]

    def write(self, sentences: Iterable[str]) -> int:
        """Append sentences; "" ends a document. Returns the number of tokens written so far."""
        start, previous = self.tokens.tell() // 2, None
        for sentence in sentences:
            if not sentence and previous is None:
                continue
            tokens = self.encode(sentence) or [END]
            self.tokens.write(array("H", tokens))
            if sentence and previous is not None:
                self.pairs.write(array("q", (previous, start, start + len(tokens))))
            start, previous = start + len(tokens), start if sentence else None
        return start


@dataclass(frozen=True)
class Text:
    """A range of the tokens in a folder. It holds no data, so it is cheap to pickle."""

    folder: Path
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def window_count(self, length: int) -> int:
        return max(len(self) - 1, 0) // length

    def windows(self, rows: ArrayLike, length: int) -> Tokens:
        """`length + 1` tokens for each row: `[:-1]` are the inputs and `[1:]` the targets.

        Rows must be below `window_count`. Windows cross documents. Their targets do not overlap.
        """
        places = np.asarray(rows, np.int64)[:, None] * length + np.arange(length + 1)
        return np.asarray(self._tokens(self.start, self.stop)[places], np.int32)

    def pair_count(self) -> int:
        return len(self._pair_numbers)

    def pair(self, row: int, longest: int) -> tuple[Tokens, Tokens]:
        """The text before and after a place where two sentences of one document meet.

        Each side has as many whole sentences as fit in `longest` tokens, or else the start of
        one. Both are cut by that same rule, so their edges do not tell which came first.
        """
        pairs, numbers = _mapped(self.folder / PAIRS_FILE, "3int64"), self._pair_numbers
        start, middle, stop = pairs[numbers[row]].tolist()
        for number in reversed(numbers[:row]):
            if pairs[number, 1] != start or middle - pairs[number, 0] > longest:
                break
            start = pairs[number, 0]
        for number in numbers[row + 1 :]:
            if pairs[number, 1] != stop or pairs[number, 2] - middle > longest:
                break
            stop = pairs[number, 2]
        before, after = self._tokens(start, middle), self._tokens(middle, stop)
        return before[:longest].astype(np.int32), after[:longest].astype(np.int32)

    def _tokens(self, start: int, stop: int) -> NDArray[Any]:
        return _mapped(self.folder / TOKENS_FILE, "uint16")[start:stop]

    @functools.cached_property
    def _pair_numbers(self) -> range:
        # NumPy's own search would first copy the whole column.
        pairs = _mapped(self.folder / PAIRS_FILE, "3int64")
        first = bisect.bisect_left(pairs, self.start, key=lambda pair: pair[0])
        return range(first, bisect.bisect_right(pairs, self.stop, key=lambda pair: pair[2]))


@functools.cache
def _mapped(file: Path, dtype: str) -> NDArray[Any]:
    if not file.stat().st_size:  # an empty file cannot be mapped
        return np.empty(0, dtype)
    return np.asarray(np.memmap(file, dtype, mode="r"))
