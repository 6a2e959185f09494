"""Find a file's rows, from its start or from a bookmark, without parsing them."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from elaunch import UsageError

from .files import HELD_OUT_EVERY, LONGEST_LINE, DataFile, bare, reading, trimmed
from .inflate import START, Entry, inflate

_PIECE = 1 << 20


@dataclass(frozen=True)
class Bookmark:
    """The end of a row, just before its newline."""

    offset: int = 0  # in the text, which for gzip is not the file
    line: int = 1  # the number of the line that holds `offset`
    rows: int = 0  # before `offset`
    tail: bytes = b""  # the text just before `offset`, to check that the file is the same
    entry: Entry = START  # for gzip, the last entry before `offset`


BEGINNING = Bookmark()


@dataclass(frozen=True)
class Rows:
    """Some of the rows in one piece of a file's text. Slice it like a list."""

    file: DataFile
    entry: Entry
    offset: int  # of `text`
    text: bytes
    places: NDArray[np.int64]  # each row's start and end in `text`, line number and row number

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, which: slice) -> "Rows":
        return replace(self, places=self.places[which])

    def lines(self) -> list[bytes]:
        return [bare(self.text[start:end]) for start, end in self.places[:, :2].tolist()]

    def line_numbers(self) -> list[int]:
        return [int(number) for number in self.places[:, 2]]

    def bookmark(self) -> Bookmark:
        """After the last of these rows."""
        start, end, line, row = self.places[-1].tolist()
        tail = self.text[max(start, self.entry.offset - self.offset) : end]
        return Bookmark(self.offset + end, line, row, tail, self.entry)


def read_rows(file: DataFile, after: Bookmark = BEGINNING) -> Iterator[Rows]:
    """The rows of the file's part, with no header and no blank lines. No `Rows` is empty."""
    offset, line, row, unfinished = after.offset, after.line, after.rows, b""
    for entry, piece in _text_after(file, after):
        text = unfinished + piece
        starts, ends, is_row = _find_lines(text, file.header)
        numbers = row + np.cumsum(is_row)
        row += int(is_row.sum())
        if file.part != "whole":
            is_row &= (numbers % HELD_OUT_EVERY == 0) == (file.part == "held-out")
        if is_row.any():
            places = np.stack([starts, ends, line + np.arange(len(ends)), numbers], axis=1)
            yield Rows(file, entry, offset, text, places[is_row])

        unfinished = text[text.rfind(b"\n") + 1 :]
        offset, line = offset + len(text) - len(unfinished), line + len(ends)
        if len(unfinished) > LONGEST_LINE:
            raise UsageError(f"{file.path}, line {line}: too long for a row. Fix or remove it.")


def _find_lines(
    text: bytes, header: bytes
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.bool_]]:
    """Where each whole line starts and ends, and whether it is a row."""
    characters = np.frombuffer(text, np.uint8)
    ends = np.flatnonzero(characters == ord("\n"))
    starts = np.append(0, ends + 1)[:-1]
    # Only the few lines that begin like a header or with no digit are looked at one by one.
    firsts = characters[starts]
    is_row = (firsts >= ord("0")) & (firsts <= ord("9")) & (firsts != (header or b"\0")[0])
    for index in np.flatnonzero(~is_row):
        line = trimmed(bare(text[starts[index] : ends[index]]))
        is_row[index] = line not in (b"", header)  # joined files repeat their header
    return starts, ends, is_row


def _text_after(file: DataFile, after: Bookmark) -> Iterator[tuple[Entry, bytes]]:
    """Adds a newline at the end, because the file's last line may have none."""
    entry, start, seen = START, after.offset - len(after.tail), b""
    with reading(file.path), file.path.open("rb") as opened:
        pieces = inflate(opened, after.entry) if file.gzipped else _plain(opened, start)
        for entry, offset, piece in pieces:
            seen += piece[max(0, start - offset) : max(0, after.offset - offset)]
            if offset + len(piece) > after.offset:
                if seen != after.tail:
                    break
                yield entry, piece[max(0, after.offset - offset) :]
    if seen != after.tail:
        raise UsageError(
            f"{file.path} has changed at or before line {after.line}, the last that this run read."
            " Put the old file back, or start over with another run.name."
        )
    yield entry, b"\n"


def _plain(file: BinaryIO, start: int) -> Iterator[tuple[Entry, int, bytes]]:
    file.seek(start)
    for offset in itertools.count(start, _PIECE):
        if not (piece := file.read(_PIECE)):
            return
        yield START, offset, piece
