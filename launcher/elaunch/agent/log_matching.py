"""Finds known causes of failure in a rank's output, and in the logs that libraries write."""

import contextlib
import glob
import itertools
import os
import re
import stat
import time
from collections.abc import Callable, Iterator, Sequence

import msgspec

from elaunch.protocol.diagnostics import Cause, LogMatch, matching
from elaunch.protocol.text import encodable, shorten
from elaunch.system.redaction import quote, redact

_MOST_FILES, _FILES_QUOTED, _LINES_EACH, _LONGEST_LINE = 2000, 5, 4, 400
_TAIL_BYTES = 1 << 17
_ERROR_LINE = re.compile(r"^[EF]\d{4} |\b(error|fatal|fail(ed|ure)?|abort(ed)?|panic)\b", re.I)


_READ_BYTES, _CONTEXT_CHARS = 2500, 300  # on each side of a match in a long line
_STALE_AFTER = 5  # progress counts; Python may run a few calls ahead of a failed device


class LogMatcher:
    """Matches one rank's output against the known causes.

    A match expires as the rank progresses.
    """

    def __init__(self, rank: int, causes: Sequence[Cause], progress: Callable[[], int]) -> None:
        self._rank, self._progress = rank, progress
        self._phrases = [(c.name, words.encode()) for c in causes for words in c.contains]
        self._clearing = [(c.name, words.encode()) for c in causes for words in c.cleared_by]
        # By cause, with the progress at that time.
        self._latest: dict[str, tuple[LogMatch, int]] = {}
        self._first_progress: dict[str, int] = {}

    def scan(self, data: bytes) -> None:
        offsets = dict(_last_offsets(self._phrases, data))
        for cause, offset in offsets.items():
            progress = self._progress()
            if cause not in self._latest or self._latest[cause][1] != progress:
                doubted = (
                    progress - self._first_progress.setdefault(cause, progress) >= _STALE_AFTER
                )
                log_match = LogMatch(
                    self._rank, cause, _line_at(data, offset), time.time(), doubted
                )
                self._latest[cause] = log_match, progress
        for cause, offset in _last_offsets(self._clearing, data):
            if offset > offsets.get(cause, -1):
                self._latest.pop(cause, None)

    def fresh(self) -> tuple[LogMatch, ...]:
        """The matches that have not expired."""
        progress = self._progress() if self._latest else 0
        return tuple(
            msgspec.structs.replace(log_match, passed=progress > then)
            for log_match, then in self._latest.values()
            if progress - then < _STALE_AFTER
        )


def _last_offsets(phrases: list[tuple[str, bytes]], data: bytes) -> list[tuple[str, int]]:
    def found() -> Iterator[tuple[str, int]]:
        for cause, phrase in phrases:
            if phrase in data:  # much faster than `rfind` when there is no match
                yield cause, data.rfind(phrase)

    return sorted(found(), key=lambda each: each[1])


def _line_at(data: bytes, offset: int) -> str:
    # Redact before cutting, or a password could lose the URL that marks it as a secret.
    before = data[max(0, offset - _READ_BYTES) : offset].replace(b"\r", b"\n").rpartition(b"\n")[2]
    line = before + data[offset : offset + _READ_BYTES].splitlines()[0]
    text = redact(line.decode(errors="replace"))
    start = max(0, len(redact(before.decode(errors="replace"))) - _CONTEXT_CHARS)
    return shorten(text[start:].strip(), 2 * _CONTEXT_CHARS)


class ExternalLogs:
    """The side logs: files that libraries and drivers write outside the ranks' output."""

    def __init__(self, patterns: Sequence[str], causes: Sequence[Cause]) -> None:
        self._patterns, self._causes = patterns, causes
        self._before = {_identity(status): status for _, status in self._files()}

    def relevant_lines(self) -> list[str]:
        """A few of the lines written since this object was made, preferring causes and errors."""
        changed = {}  # by inode, since glog also makes a link to each file
        for path, status in self._files():
            before = self._before.get(_identity(status))
            if before is None or (before.st_mtime_ns, before.st_size) != (
                status.st_mtime_ns,
                status.st_size,
            ):
                start = before.st_size if before and before.st_size < status.st_size else 0
                changed[_identity(status)] = (
                    status.st_mtime_ns,
                    path,
                    max(start, status.st_size - _TAIL_BYTES),
                )
        quoted: dict[str, str] = {}  # glog writes an error to each level's file
        for _, path, start in sorted(changed.values(), reverse=True)[:_FILES_QUOTED]:
            for line in self._lines(path, start):
                quoted.setdefault(line, f"{encodable(path)}: {line}")
        return list(quoted.values())

    def _lines(self, path: str, start: int) -> list[str]:
        try:
            with open(path, "rb") as file:
                file.seek(start)
                text = file.read(_TAIL_BYTES).decode(errors="replace")
        except OSError:
            return []
        lines = [line.strip() for line in text.splitlines() if line.strip()]
        causes = matching(self._causes, text)
        known = [line for line in lines if matching(causes, line)]
        chosen = known or list(filter(_ERROR_LINE.search, lines)) or lines
        return [quote(line, _LONGEST_LINE) for line in chosen[-_LINES_EACH:]]

    def _files(self) -> Iterator[tuple[str, os.stat_result]]:
        for path in itertools.islice(self._paths(), _MOST_FILES):
            with contextlib.suppress(OSError):
                if stat.S_ISREG((status := os.stat(path)).st_mode):
                    yield path, status

    def _paths(self) -> Iterator[str]:
        for pattern in self._patterns:
            for path in [pattern] if os.path.exists(pattern) else glob.iglob(pattern):
                yield path
                for folder, _, names in os.walk(path):
                    yield from (os.path.join(folder, name) for name in names)


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino
