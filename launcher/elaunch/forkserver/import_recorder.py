"""Records what a rank imports, and its environment at each import, for the template to repeat."""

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
    """The environment, `sys.path` and working directory at the time of an import."""

    variables: dict[str, str | None]  # those changed since the rank started; None means unset
    path: list[str]
    unknown: frozenset[str] = frozenset()  # variables whose values may differ in another rank
    folder: str | None = "."  # the working directory; None if it may differ in another rank

    @property
    def absolute_path(self) -> list[str]:
        return [os.path.abspath(os.path.join(self.folder or ".", each)) for each in self.path]

    def without_computed(self, sources: str, target: list[str]) -> "ImportContext":
        """Mark computed values as unknown. Only literals are sure to recur in the next attempt."""
        computed = {
            name
            for name, value in self.variables.items()
            if value is not None and value != os.environ.get(name)
            if f'"{value}"' not in sources and f"'{value}'" not in sources
        }
        known = {name: value for name, value in self.variables.items() if name not in computed}
        folder = (
            self.folder if self.folder and _is_stable_folder(self.folder, sources, target) else None
        )
        return ImportContext(known, self.path, self.unknown | computed, folder)


def _is_stable_folder(folder: str, sources: str, target: list[str]) -> bool:
    """Whether the code or the command line names the folder, or it holds the program."""
    path = Path(folder).resolve()
    if path == Path.cwd() or Path(target[0]).resolve().is_relative_to(path):
        return True
    named = [word.rpartition("=")[2] for word in target]
    if any(word and Path(word).resolve() == path for word in named):
        return True
    return re.search(rf"""["'/]{re.escape(path.name)}/?["']""", sources) is not None


class ImportRecorder(importlib.abc.MetaPathFinder):
    """An import hook that finds nothing, and writes each import to the file `record`."""

    def __init__(self, record: int) -> None:
        self._record, self._pid = record, os.getpid()
        self._start = dict(os.environ)
        self._last: tuple[dict[bytes, bytes], list[str], str] | None = None

    def find_spec(self, name: str, *_: Any, **__: Any) -> None:
        # Skip calls that only ask whether the module is installed.
        importing = sys._getframe(2).f_code.co_name == "_find_and_load_unlocked"
        if importing and os.getpid() == self._pid:
            with contextlib.suppress(OSError, TypeError, AttributeError, RuntimeError):
                self._record_import(name)

    def _record_import(self, name: str) -> None:
        lines: list[Any] = [name]
        raw = vars(os.environ)["_data"]  # comparing the decoded variables would slow each import
        folder = os.getcwd()
        if (raw, sys.path, folder) != self._last:
            self._last, now = (dict(raw), list(sys.path), folder), dict(os.environ)
            names = now.keys() | self._start.keys()
            changed = {key: now.get(key) for key in names if now.get(key) != self._start.get(key)}
            lines.insert(0, [changed, list(map(os.fspath, sys.path)), folder])
        os.write(self._record, "".join(f"{json.dumps(line)}\n" for line in lines).encode())


def merge_records(records: list[int]) -> Iterator[tuple[str, ImportContext | None]]:
    """Each module that any rank imported, with the context that the ranks have in common.

    The context is None unless every rank imported the module, with the same `sys.path`.
    """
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
