"""The journal: append-only segments in the run folder, one pair for each launch.

Progress has a file of its own, of which `status` reads only the end, however long the run.
"""

import contextlib
import fcntl
import os
import re
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from elaunch.entries import Entry, Progress
from elaunch.errors import UsageError
from elaunch.text import encodable, redact

VERSION = 1
FOLDER = "journal"
LOCK = "launcher.lock"

_SEGMENT = re.compile(r"(\d{8})\.events\.jsonl", re.ASCII)
_WHOLE_FILE = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
_FIRST_TAIL_BYTES = 1 << 16


class Line(msgspec.Struct, frozen=True):
    time: float
    entry: Entry


class _Header(msgspec.Struct):
    format: str
    version: int


_DECODER = msgspec.json.Decoder(Line)


class Writer:
    """Appends one launch's segment."""

    def __init__(self, run_dir: Path) -> None:
        (run_dir / FOLDER).mkdir(exist_ok=True)
        number = max(segments(run_dir), default=0) + 1
        header = msgspec.json.encode(_Header("elaunch-journal", VERSION)) + b"\n"
        self._progress = _path(run_dir, number, "progress").open("wb", buffering=0)
        self._events = _path(run_dir, number, "events").open("wb", buffering=0)
        for file in (self._progress, self._events):
            file.write(header)
        self._torn = False

    def append(self, entry: Entry) -> None:
        """Raises OSError if the disk is full; the next entry then starts on a new line."""
        file = self._progress if isinstance(entry, Progress) else self._events
        line = {"time": round(time.time(), 3), "entry": _scrubbed(msgspec.to_builtins(entry))}
        data = b"\n" * self._torn + msgspec.json.encode(line) + b"\n"
        self._torn = True
        self._torn = file.write(data) != len(data)

    def close(self) -> None:
        for file in (self._progress, self._events):
            with contextlib.suppress(OSError), file:
                os.fsync(file.fileno())


def segments(run_dir: Path) -> list[int]:
    try:
        names = os.listdir(run_dir / FOLDER)
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(int(match[1]) for name in names if (match := _SEGMENT.fullmatch(name)))


def read_events(run_dir: Path, segment: int) -> Iterator[Line]:
    path = _path(run_dir, segment, "events")
    with path.open("rb") as file:
        _check_header(file.readline(), path)
        yield from filter(None, map(_decode, file))


def last_progress(run_dir: Path, segment: int) -> Line | None:
    try:
        file = _path(run_dir, segment, "progress").open("rb")
    except FileNotFoundError:
        return None
    with file:
        size, tail = file.seek(0, os.SEEK_END), _FIRST_TAIL_BYTES
        while True:
            file.seek(max(0, size - tail))
            found = next(filter(None, map(_decode, reversed(file.readlines()))), None)
            if found or tail >= size:
                return found
            tail *= 16


def lock(run_dir: Path) -> int | None:
    """A descriptor that holds the run folder until it is closed, or None if another does."""
    descriptor = os.open(run_dir / LOCK, os.O_RDWR | os.O_CREAT, 0o644)
    try:
        # Unlike flock, this kind of lock can be tested without being taken.
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _WHOLE_FILE)
    except (BlockingIOError, PermissionError):
        os.close(descriptor)
        return None
    return descriptor


def is_locked(run_dir: Path) -> bool:
    try:
        with (run_dir / LOCK).open("rb") as file:
            holder = fcntl.fcntl(file, fcntl.F_OFD_GETLK, _WHOLE_FILE)
    except FileNotFoundError:
        return False
    return bool(struct.unpack_from("h", holder)[0] != fcntl.F_UNLCK)


def _path(run_dir: Path, segment: int, kind: str) -> Path:
    return run_dir / FOLDER / f"{segment:08d}.{kind}.jsonl"


def _check_header(line: bytes, path: Path) -> None:
    try:
        version = msgspec.json.decode(line, type=_Header).version
    except (msgspec.DecodeError, UnicodeDecodeError):
        return  # cut off as it was created
    if version > VERSION:
        raise UsageError(f"{path} has journal version {version}; upgrade elaunch to read it")


def _decode(line: bytes) -> Line | None:
    try:
        return _DECODER.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None  # cut off by a crash or a full disk, or an entry that a later release added


def _scrubbed(value: Any) -> Any:
    if isinstance(value, str):
        return redact(encodable(value))
    if isinstance(value, dict):
        return {key: _scrubbed(inner) for key, inner in value.items()}
    return [_scrubbed(inner) for inner in value] if isinstance(value, list) else value
