"""Detect a file's compression, delimiter and columns from its first line."""

import codecs
import contextlib
import gzip
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from elaunch import UsageError

INTEGERS = 13
CATEGORIES = 26
COLUMNS = (
    "label",
    *(f"I{number + 1}" for number in range(INTEGERS)),
    *(f"C{number + 1}" for number in range(CATEGORIES)),
)
ROW_FORMAT = f"A row is a 0/1 label, {INTEGERS} integers and {CATEGORIES} hexadecimal categories."
LONGEST_LINE = 1 << 16
HELD_OUT_EVERY = 16  # with only one file, one row in this many is held out

_ARCHIVES = {
    "zip": rb"PK\x03\x04",
    "bzip2": rb"BZh\d",
    "xz": rb"\xfd7zXZ",
    "Zstandard": rb"\x28\xb5\x2f\xfd",
    "Parquet": rb"PAR1",
    "tar": rb"(?s).{257}ustar",
}


@dataclass(frozen=True)
class DataFile:
    path: Path
    gzipped: bool
    delimiter: str
    header: bytes  # empty if there is none
    fields: int  # in each row, before any extra delimiters at its end
    order: tuple[int, ...]  # the field that holds each of COLUMNS
    part: Literal["whole", "training", "held-out"] = "whole"  # which of its rows are read
    unnamed: int = 0  # columns after `fields` that the header has no name for, which are ignored


def inspect_file(path: Path) -> DataFile:
    with reading(path):
        with path.open("rb") as file:
            gzipped = file.read(2) == b"\x1f\x8b"
        with gzip.open(path) if gzipped else path.open("rb") as file:
            head = file.read(LONGEST_LINE)
    _refuse_other_formats(path, head)

    lines = (bare(line) for line in head.split(b"\n"))
    first = next((line for line in lines if not is_blank(line)), None)
    if first is None:
        raise UsageError(f"{path} is empty. Remove it, or fetch it again.")
    if b"\r" in first:
        raise UsageError(f"{path} ends its lines with CR alone. Save it with LF or CRLF.")
    text = first.decode(errors="replace")
    delimiter = max("\t,;", key=text.count)
    names = [name.strip(' \t"').lower() for name in text.split(delimiter)]
    written = len(names)
    while len(names) > len(COLUMNS) and not names[-1]:
        names.pop()

    usual_names = [name.lower() for name in COLUMNS]
    if set(usual_names) <= set(names):  # in any order, and perhaps beside an index or an id
        order = tuple(map(names.index, usual_names))
        unnamed = written - len(names)
        return DataFile(
            path, gzipped, delimiter, trimmed(first), len(names), order, unnamed=unnamed
        )
    if len(names) != len(COLUMNS):
        number = head[: head.index(first)].count(b"\n") + 1
        unlabelled = " Kaggle's test.txt has no labels: use its train.txt alone."
        raise UsageError(
            f"{path}, line {number}: expected {len(COLUMNS)} fields, found {len(names)}. "
            f"{ROW_FORMAT}{unlabelled if len(names) == len(COLUMNS) - 1 else ''}"
        )
    header = trimmed(first) if _is_header(names) else b""
    return DataFile(path, gzipped, delimiter, header, len(names), tuple(range(len(names))))


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn errors that the user must fix into a UsageError. Disk errors may be temporary."""
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UsageError(f"{path} is damaged or cut short ({error}). Fetch it again.") from None
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def bare(line: bytes) -> bytes:
    line = line.removeprefix(codecs.BOM_UTF8)
    ended = line.rstrip(b"\t")  # a tool that knows only LF appends its tab after the CR
    return ended.rstrip(b"\r") if ended.endswith(b"\r") else line


def trimmed(line: bytes) -> bytes:
    """The line without its trailing empty fields."""
    return line.rstrip(b' \t,;"\r\x1a')


def is_blank(line: bytes) -> bool:
    """Spreadsheets write an empty row as delimiters alone."""
    return not trimmed(line)


def _is_header(names: list[str]) -> bool:
    numbered = [str(number) for number in range(len(names))]  # pandas's default column names
    return names == numbered or all(re.search("[a-z]", name) for name in names)


def _refuse_other_formats(path: Path, head: bytes) -> None:
    for name, mark in _ARCHIVES.items():
        if re.match(mark, head):
            raise UsageError(f"{path} is a {name} file. Unpack it to plain text, or gzip that.")
    if b"\0" in head[:64]:
        raise UsageError(f"{path} is in another encoding, such as UTF-16. Save it as UTF-8.")
