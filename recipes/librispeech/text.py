"""Characters as CTC targets: from written text to labels, and from a model's output to text."""

import re
import unicodedata
from collections.abc import Iterable
from itertools import groupby

ALPHABET = " 'ABCDEFGHIJKLMNOPQRSTUVWXYZ"
BLANK = 0
LABEL_COUNT = 1 + len(ALPHABET)

_LABELS = {character: label for label, character in enumerate(ALPHABET, start=1)}
_OUTSIDE_ALPHABET = re.compile(f"[^{ALPHABET}]")
_APOSTROPHES = "\N{RIGHT SINGLE QUOTATION MARK}\N{MODIFIER LETTER APOSTROPHE}"
_SPOKEN_PUNCTUATION = "&%@#"


def normalize(text: str) -> str:
    """Spell text as LibriSpeech does: capitals, no accents or punctuation, single spaces.

    Raises ValueError for a character that is spoken but has no label, such as a digit.
    """
    decomposed = unicodedata.normalize("NFKD", text).upper()
    return " ".join(_OUTSIDE_ALPHABET.sub(_respell, decomposed).split())


def _respell(match: re.Match[str]) -> str:
    character = match.group()
    category = unicodedata.category(character)
    if character in _APOSTROPHES:
        return "'"
    if category in ("Mn", "Cf"):  # accents and invisible marks
        return ""
    if character.isspace() or (category[0] == "P" and character not in _SPOKEN_PUNCTUATION):
        return " "
    raise ValueError(f"{character!r} is not in the alphabet; spell it out in the letters A to Z")


def encode(text: str) -> list[int]:
    return [_LABELS[character] for character in text]


def decode(frame_labels: Iterable[int]) -> str:
    """Read the likeliest label of each frame as CTC does: merge repeats, then drop blanks."""
    characters = (ALPHABET[label - 1] for label, _ in groupby(frame_labels) if label != BLANK)
    return " ".join("".join(characters).split())
