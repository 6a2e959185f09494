"""A vocabulary of word pieces, learnt from the text by byte-pair encoding.

Every byte is a piece, so any text can be encoded. A word's first piece starts with a space.
"""

import functools
import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain, pairwise

PAD, START, END, MASK = range(4)  # END follows each document
SPECIAL = (b"[PAD]", b"[START]", b"[END]", b"[MASK]")
SMALLEST = len(SPECIAL) + 256
LARGEST = 1 << 16  # tokens are stored in 16 bits

_MOST_WORDS = 100_000  # distinct words to learn from
_LONGEST_PIECE = 24  # in bytes
_LETTERS_OR_MARKS = re.compile(r" ?(?:\w{1,24}|[^\w ]{1,24})")  # no piece mixes the two

Pair = tuple[bytes, bytes]


@dataclass(frozen=True)
class Vocabulary:
    learnt: bytes  # the pieces longer than a byte, one per line; the others are fixed

    @functools.cached_property
    def pieces(self) -> list[bytes]:
        """Indexed by token."""
        return [*SPECIAL, *(bytes([byte]) for byte in range(256)), *self.learnt.splitlines()]

    def __len__(self) -> int:
        return len(self.pieces)

    def encoder(self) -> Callable[[str], list[int]]:
        """A function from text to tokens, which takes the longest piece that fits each time."""
        token_of = {piece: n for n, piece in enumerate(self.pieces) if n >= len(SPECIAL)}

        @functools.lru_cache(maxsize=1 << 17)
        def encode_word(word: str) -> list[int]:
            letters, start, tokens = f" {word}".encode(), 0, []
            while start < len(letters):
                piece = letters[start : start + _LONGEST_PIECE]
                while piece not in token_of:
                    piece = piece[:-1]
                tokens.append(token_of[piece])
                start += len(piece)
            return tokens

        return lambda text: list(chain.from_iterable(map(encode_word, text.split())))

    def decode(self, tokens: Iterable[int]) -> str:
        """Skips tokens beyond the vocabulary, since a model's embedding table may be larger."""
        known = (self.pieces[token] for token in tokens if token < len(self))
        return b"".join(known).decode(errors="replace").strip()


def learn_vocabulary(sentences: Iterable[str], size: int) -> Vocabulary:
    """At most `size` pieces. Ties go by byte order, so every node learns the same ones."""
    found = Counter(word for text in sentences for word in _LETTERS_OR_MARKS.findall(f" {text}"))
    common = found.most_common(_MOST_WORDS)
    words = [[bytes([byte]) for byte in word.encode()] for word, _ in common]
    counts: Counter[Pair] = Counter()
    holders: defaultdict[Pair, set[int]] = defaultdict(set)  # the words that a pair was seen in

    def count_pairs(word: int, sign: int) -> Iterable[Pair]:
        pairs = list(pairwise(words[word]))
        for pair in pairs:
            counts[pair] += sign * common[word][1]
            holders[pair].add(word)
        return pairs

    for word in range(len(words)):
        count_pairs(word, +1)
    queue = sorted((-count, pair) for pair, count in counts.items())
    learnt: dict[bytes, None] = {}
    while queue and SMALLEST + len(learnt) < min(size, LARGEST):
        negated, best = heapq.heappop(queue)
        piece = b"".join(best)
        outdated = -negated != counts[best]
        if outdated or counts[best] < 2 or len(piece) > _LONGEST_PIECE:
            continue
        learnt[piece] = None
        changed: set[Pair] = set()
        for word in holders.pop(best):
            changed.update(count_pairs(word, -1))
            words[word] = _merge(words[word], best)
            changed.update(count_pairs(word, +1))
        for pair in changed:
            heapq.heappush(queue, (-counts[pair], pair))
    return Vocabulary(b"\n".join(learnt))


def _merge(word: list[bytes], pair: Pair) -> list[bytes]:
    merged: list[bytes] = []
    for piece in word:
        if merged and (merged[-1], piece) == pair:
            merged[-1] += piece
        else:
            merged.append(piece)
    return merged
