"""A log that keeps its newest lines within a fixed size. A full disk costs the log, not the run."""

import contextlib
import io
import os
from pathlib import Path


class LogFile:
    """At half of `max_size` the file becomes `<name>.1`, in place of the one before."""

    def __init__(self, path: Path, max_size: int) -> None:
        self.path = path
        self._half = max_size // 2
        self._size = 0
        self._file: io.FileIO | None = None
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("ab", buffering=0)
            self._size = self._file.tell()

    def write(self, data: bytes) -> None:
        data = data[-self._half :]
        with contextlib.suppress(OSError):
            if self._file and self._size + len(data) > self._half:
                with contextlib.suppress(FileNotFoundError):  # somebody has cleared up
                    os.replace(self.path, f"{self.path}.1")
                old, self._file = self._file, self.path.open("ab", buffering=0)
                self._size = 0
                old.close()
            if self._file:
                self._size += self._file.write(data)

    def close(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):
                self._file.close()
