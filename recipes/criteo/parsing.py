"""Turn rows of text into numbers, or name the first row that is malformed."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from elaunch import UsageError

from .files import CATEGORIES, COLUMNS, INTEGERS, ROW_FORMAT, DataFile
from .rows import Rows

NO_CATEGORY = 1 << 32  # for an empty field: no eight digits give this

_LONGEST_FIELD = 24
_HEX_VALUES = np.full(256, 16, np.uint8)
_HEX_VALUES[list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]


class Clicks(NamedTuple):
    labels: NDArray[np.float64]  # [rows]
    integers: NDArray[np.float64]  # [rows, 13], with 0 for an empty field
    categories: NDArray[np.uint64]  # [rows, 26]


class _Malformed(Exception):
    """The message is accurate only if a single row was parsed."""


def parse(pieces: list[Rows]) -> Clicks:
    none = Clicks(np.zeros(0), np.zeros((0, INTEGERS)), np.zeros((0, CATEGORIES), np.uint64))
    parsed = [_parse_or_bisect(rows) for rows in pieces if len(rows)]
    return Clicks(*map(np.concatenate, zip(none, *parsed, strict=True)))


def _parse_or_bisect(rows: Rows) -> Clicks:
    try:
        return _parse(rows.lines(), rows.file)
    except _Malformed as error:
        if len(rows) == 1:
            raise UsageError(
                f"{rows.file.path}, line {rows.line_numbers()[0]}: {error}. {ROW_FORMAT} "
                "Fix or remove that line, then run the same command."
            ) from None
    return parse([rows[: len(rows) // 2], rows[len(rows) // 2 :]])


def _parse(lines: list[bytes], file: DataFile) -> Clicks:
    fields = _columns(lines, file)
    labels, integers, categories = np.split(fields, [1, 1 + INTEGERS], axis=1)

    clicked = _numbers(labels)
    counts = _numbers(np.where(integers == b"", b"0", integers))
    codes, is_code = _hexadecimal(categories)
    is_whole = np.isfinite(counts) & (counts == np.floor(counts))
    is_valid = np.hstack([(clicked == 0) | (clicked == 1), is_whole, is_code])
    if not is_valid.all():
        row, column = np.argwhere(~is_valid)[0]
        wanted = "an integer" if column <= INTEGERS else "eight hexadecimal digits"
        found = fields[row, column].decode(errors="replace")
        raise _Malformed(f"{COLUMNS[column]} is {found!r}, not {wanted if column else '0 or 1'}")
    return Clicks(clicked[:, 0], counts, codes)


def _columns(lines: list[bytes], file: DataFile) -> NDArray[np.bytes_]:
    """In the order of COLUMNS. One NumPy call can split only rows of equal field count."""
    delimiter = file.delimiter.encode()
    widths = np.array([line.count(delimiter) for line in lines])
    columns = np.empty((len(lines), len(COLUMNS)), f"S{_LONGEST_FIELD}")
    for width in np.unique(widths):
        alike = np.flatnonzero(widths == width)
        columns[alike] = _split([lines[index] for index in alike.tolist()], file)
    return columns


def _split(lines: list[bytes], file: DataFile) -> NDArray[np.bytes_]:
    try:
        fields = np.loadtxt(
            lines,
            dtype=f"S{_LONGEST_FIELD}",
            delimiter=file.delimiter,
            comments=None,
            quotechar='"',
            ndmin=2,
            encoding="latin-1",  # accepts any byte, so that a later error can name the column
        )
    except ValueError:
        raise _Malformed("it holds a stray line break") from None
    extra = np.strings.strip(fields[:, file.fields + file.unnamed :])
    if len(fields) != len(lines) or fields.shape[1] < file.fields or (extra != b"").any():
        raise _Malformed(f"expected {file.fields} fields, found {fields.shape[1]}")
    fields = fields[:, file.order]
    if (np.strings.str_len(fields) == _LONGEST_FIELD).any():  # it may have been truncated
        raise _Malformed(f"a field has {_LONGEST_FIELD} characters or more")
    return np.strings.strip(fields)


def _numbers(fields: NDArray[np.bytes_]) -> NDArray[np.float64]:
    """Return NaN for a field that is not a number. Exports may write integers as 260.0."""
    try:
        return fields.astype(np.float64)
    except ValueError:
        if len(fields) > 1:
            raise _Malformed from None
        return np.array([[_number(field) for field in fields[0]]])


def _number(field: bytes) -> float:
    try:
        return float(field)
    except ValueError:
        return np.nan


def _hexadecimal(fields: NDArray[np.bytes_]) -> tuple[NDArray[np.uint64], NDArray[Any]]:
    """The values, and which fields are valid."""
    lengths = np.strings.str_len(fields)
    digits = _HEX_VALUES[fields.astype("S8", order="C").view(np.uint8)].reshape(*fields.shape, 8)
    values = (digits[..., ::2] << 4 | digits[..., 1::2]).copy().view(">u4")[..., 0]
    is_valid = (lengths == 0) | (lengths == 8) & (digits < 16).all(axis=-1)
    return np.where(lengths == 0, NO_CATEGORY, values.astype(np.uint64)), is_valid
