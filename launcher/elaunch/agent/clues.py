"""Spotting known causes in a rank's output, and forgetting them when the rank goes on."""

import time
from collections.abc import Callable, Iterator, Sequence

import msgspec

from elaunch.causes import Cause
from elaunch.findings import Clue
from elaunch.redaction import redact
from elaunch.text import shorten

_READ, _CONTEXT = 2500, 300  # of a long line, on each side of the match
_TRAINED_ON = 5  # signs of progress; Python may run a few calls ahead of a failed device


class Clues:
    def __init__(self, rank: int, causes: Sequence[Cause], progress: Callable[[], int]) -> None:
        self._rank, self._progress = rank, progress
        self._phrases = [(c.name, words.encode()) for c in causes for words in c.contains]
        self._clearing = [(c.name, words.encode()) for c in causes for words in c.cleared_by]
        self._latest: dict[str, tuple[Clue, int]] = {}  # with the progress at that time
        self._first_progress: dict[str, int] = {}

    def scan(self, data: bytes) -> None:
        places = dict(_last_places(self._phrases, data))
        for cause, place in places.items():
            progress = self._progress()
            if cause not in self._latest or self._latest[cause][1] != progress:
                doubted = progress - self._first_progress.setdefault(cause, progress) >= _TRAINED_ON
                clue = Clue(self._rank, cause, _line_at(data, place), time.time(), doubted)
                self._latest[cause] = clue, progress
        for cause, place in _last_places(self._clearing, data):
            if place > places.get(cause, -1):
                self._latest.pop(cause, None)

    def fresh(self) -> tuple[Clue, ...]:
        progress = self._progress() if self._latest else 0
        return tuple(
            msgspec.structs.replace(clue, passed=progress > then)
            for clue, then in self._latest.values()
            if progress - then < _TRAINED_ON
        )


def _last_places(phrases: list[tuple[str, bytes]], data: bytes) -> list[tuple[str, int]]:
    def found() -> Iterator[tuple[str, int]]:
        for cause, phrase in phrases:
            if phrase in data:  # much the faster search
                yield cause, data.rfind(phrase)

    return sorted(found(), key=lambda each: each[1])


def _line_at(data: bytes, place: int) -> str:
    # Redacted before it is cut, or a password might lose the URL by which it is known.
    before = data[max(0, place - _READ) : place].replace(b"\r", b"\n").rpartition(b"\n")[2]
    line = before + data[place : place + _READ].splitlines()[0]
    text = redact(line.decode(errors="replace"))
    start = max(0, len(redact(before.decode(errors="replace"))) - _CONTEXT)
    return shorten(text[start:].strip(), 2 * _CONTEXT)
