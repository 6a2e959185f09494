"""Finds the runs in a folder, or under a URL."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from elaunch.checkpoint.errors import CheckpointError
from elaunch.checkpoint.storage import Folder, is_local, open_folder
from elaunch.journal import jsonl, status
from elaunch.protocol.errors import UsageError
from elaunch.report import source
from elaunch.system.redaction import redact

DEFAULT_FOLDER = "runs"

_DEPTH = 3  # A sweep's trials, and names with a slash, are further down.
_MOST_FOLDERS, _READERS = 5000, 8
_FIELDS = ("name", "state", "step", "total_steps", "good_step", "world_size", "run_id", "updated")


def list_runs(place: str | os.PathLike[str] = DEFAULT_FOLDER) -> list[dict[str, Any]]:
    """Return the runs in a folder or under a URL, the most recently updated first.

    Each has `name`, `state`, `step`, `path` and a few more fields of `elaunch status --json`. A run
    that cannot be read has the state `unreadable`, and a `reason`.
    """
    place = os.fspath(place)
    if is_local(place) and not os.path.isdir(os.path.expanduser(place)):
        if place == DEFAULT_FOLDER:
            return []
        raise UsageError(f"there is no folder {place}; give the one that holds the runs")
    try:
        with ThreadPoolExecutor(_READERS) as pool:
            runs = [*filter(None, pool.map(_describe, _find(place, pool)))]
    except CheckpointError as error:
        raise UsageError(f"{error}. Check the place, and your access to it") from None
    return sorted(runs, key=lambda run: -(run["updated"] or 0))


def _find(place: str, pool: ThreadPoolExecutor) -> list[str]:
    root = open_folder(place)

    def list_folders(path: str) -> list[str]:
        folder: Folder = root / path if path else root
        try:
            return [name for name, size in folder.entries().items() if size is None]
        except CheckpointError:
            if not path:
                raise
            return []  # such as another user's folder

    found, level = [], [""]
    for _ in range(_DEPTH + 1):
        if len(level) > _MOST_FOLDERS:
            raise UsageError(f"{place} has over {_MOST_FOLDERS} folders; give one nearer the runs")
        listed = dict(zip(level, pool.map(list_folders, level), strict=True))
        found += [path for path, names in listed.items() if jsonl.FOLDER in names]
        level = [
            f"{path}/{name}".lstrip("/")
            for path, names in listed.items()
            for name in names
            if jsonl.FOLDER not in names and not name.startswith((".", "step-"))
        ]
    return [os.path.join(place, path) if path else place for path in found]


def _describe(path: str) -> dict[str, Any] | None:
    try:
        with source.opened(path) as run:
            found = run.status()
    except source.NoRun:
        return None
    except UsageError as error:
        unknown = {"name": os.path.basename(path), "state": "unreadable", "reason": str(error)}
        return dict.fromkeys(_FIELDS) | unknown | {"incidents": None, "path": redact(path)}
    facts = status.as_json(found)
    summary = {name: facts[name] for name in (*_FIELDS, "reason")}
    return summary | {"incidents": len(found.incidents), "path": redact(path)}
