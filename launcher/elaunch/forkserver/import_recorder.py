"""A rank's record of what it imports, and of what its script had changed by then."""

import contextlib
import importlib.abc
import json
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class ImportContext:
    """What the script had changed by the time of an import."""

    variables: dict[str, str | None]  # those that differ from the rank's start; None is unset
    path: list[str]
    unknown: frozenset[str] = frozenset()  # variables that another rank may have otherwise
    folder: str | None = "."  # the working directory; None if another rank may have another

    @property
    def absolute_path(self) -> list[str]:
        return [os.path.abspath(os.path.join(self.folder or ".", each)) for each in self.path]

    def trusting(self, sources: str, target: list[str]) -> "ImportContext":
        """Only a value that is spelt out in the code is sure to be the same in the next attempt."""
        computed = {
            name
            for name, value in self.variables.items()
            if value is not None and value != os.environ.get(name)
            if f'"{value}"' not in sources and f"'{value}'" not in sources
        }
        known = {name: value for name, value in self.variables.items() if name not in computed}
        folder = self.folder if self.folder and _is_lasting(self.folder, sources, target) else None
        return ImportContext(known, self.path, self.unknown | computed, folder)


def _is_lasting(folder: str, sources: str, target: list[str]) -> bool:
    """Whether the code or the command line names the folder, or it holds the program."""
    path = Path(folder).resolve()
    if path == Path.cwd() or Path(target[0]).resolve().is_relative_to(path):
        return True
    named = [word.rpartition("=")[2] for word in target]
    if any(word and Path(word).resolve() == path for word in named):
        return True
    return re.search(rf"""["'/]{re.escape(path.name)}/?["']""", sources) is not None


class ImportRecorder(importlib.abc.MetaPathFinder):
    def __init__(self, record: int) -> None:
        self._record, self._pid = record, os.getpid()
        self._start = dict(os.environ)
        self._last: tuple[dict[bytes, bytes], list[str], str] | None = None

    def find_spec(self, name: str, *_: Any, **__: Any) -> None:
        # Not when somebody only asks whether the module is installed.
        importing = sys._getframe(2).f_code.co_name == "_find_and_load_unlocked"
        if importing and os.getpid() == self._pid:
            with contextlib.suppress(OSError, TypeError, AttributeError, RuntimeError):
                self._note(name)

    def _note(self, name: str) -> None:
        lines: list[Any] = [name]
        raw = vars(os.environ)["_data"]  # comparing the decoded variables would slow each import
        folder = os.getcwd()
        if (raw, sys.path, folder) != self._last:
            self._last, now = (dict(raw), list(sys.path), folder), dict(os.environ)
            names = now.keys() | self._start.keys()
            changed = {key: now.get(key) for key in names if now.get(key) != self._start.get(key)}
            lines.insert(0, [changed, list(map(os.fspath, sys.path)), folder])
        os.write(self._record, "".join(f"{json.dumps(line)}\n" for line in lines).encode())


def agreed(records: list[int]) -> Iterator[tuple[str, ImportContext | None]]:
    """What any rank imported. The context is None unless all did, with the same path."""
    seen = [_read(record) for record in records]
    for name in dict.fromkeys(name for each in seen for name in each):
        contexts = [each[name] for each in seen if name in each]
        first = contexts[0]
        if len(contexts) < len(seen) or any(each.path != first.path for each in contexts):
            yield name, None
            continue
        differing = {
            key for each in contexts for key, _ in each.variables.items() ^ first.variables.items()
        }
        shared = {key: value for key, value in first.variables.items() if key not in differing}
        folder = first.folder if all(each.folder == first.folder for each in contexts) else None
        yield name, ImportContext(shared, first.path, frozenset(differing), folder)


def _read(record: int) -> dict[str, ImportContext]:
    imports: dict[str, ImportContext] = {}
    context = ImportContext({}, [])
    for line in os.pread(record, os.fstat(record).st_size, 0).split(b"\n")[:-1]:
        if isinstance(entry := json.loads(line), str):
            imports.setdefault(entry, context)
        else:
            variables, path, folder = entry
            context = ImportContext(variables, path, folder=folder)
    return imports
