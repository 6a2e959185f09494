"""The telling lines that other programs' logs have gained during an attempt."""

import contextlib
import glob
import itertools
import os
import re
import stat
from collections.abc import Iterator, Sequence

from elaunch.causes import Cause, matching
from elaunch.redaction import quote
from elaunch.text import encodable

_MOST_FILES, _FILES_QUOTED, _LINES_EACH, _LONGEST_LINE = 2000, 5, 4, 400
_TAIL_BYTES = 1 << 17
_ALARMING = re.compile(r"^[EF]\d{4} |\b(error|fatal|fail(ed|ure)?|abort(ed)?|panic)\b", re.I)


class SideLogs:
    def __init__(self, patterns: Sequence[str], causes: Sequence[Cause]) -> None:
        self._patterns, self._causes = patterns, causes
        self._before = {_identity(status): status for _, status in self._files()}

    def telling_lines(self) -> list[str]:
        changed = {}  # by identity, since glog also links to each of its files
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
        chosen = known or list(filter(_ALARMING.search, lines)) or lines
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
