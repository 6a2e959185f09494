"""Removes the checkpoints that the retention policy no longer keeps, and nothing else."""

import re
from dataclasses import dataclass
from typing import Literal, Protocol

from elaunch.checkpoint import fencing, manifest, step_folders
from elaunch.checkpoint.errors import DamagedCheckpoint, NewerFormat
from elaunch.checkpoint.manifest import Manifest
from elaunch.checkpoint.step_folders import SaveId
from elaunch.checkpoint.storage import Folder

_DRAFT = re.compile(r"(manifest|finished)\.json\.[0-9a-f]{8}\.draft")

Metrics = dict[str, float | None]


class RetentionSettings(Protocol):
    @property
    def keep(self) -> int: ...
    @property
    def keep_every(self) -> int | None: ...
    @property
    def keep_best(self) -> str | None: ...
    @property
    def best_is(self) -> Literal["min", "max"]: ...


@dataclass(frozen=True)
class RetentionPolicy:
    newest: int = 3
    every: int | None = None  # Also keep the first checkpoint at or past each multiple of this.
    best: str | None = None  # Also keep the checkpoint with the best value of this metric.
    best_is: Literal["min", "max"] = "min"

    @classmethod
    def of(cls, settings: RetentionSettings) -> "RetentionPolicy":
        return cls(settings.keep, settings.keep_every, settings.keep_best, settings.best_is)


@dataclass(frozen=True)
class _CheckpointInfo:
    files: frozenset[str]
    metrics: Metrics


def steps_to_keep(metrics: dict[int, Metrics], keep: RetentionPolicy) -> set[int]:
    steps = sorted(metrics)
    kept = set(steps[-keep.newest :])
    if keep.every:
        # Timed saves rarely land on a multiple, so the first checkpoint of each interval is kept.
        firsts = {step // keep.every: step for step in reversed(steps) if step >= keep.every}
        kept.update(firsts.values())
    if keep.best:
        scores = {s: score for s in steps if (score := metrics[s].get(keep.best)) is not None}
        if scores:
            kept.add((min if keep.best_is == "min" else max)(scores, key=scores.__getitem__))
    return kept


class Pruner:
    """Prunes a job's folder. It remembers the manifests that it has read, so each is read once."""

    def __init__(self, root: Folder, keep: RetentionPolicy) -> None:
        self._root = root
        self._keep = keep
        # None marks a folder that this job must not remove.
        self._checkpoints: dict[int, _CheckpointInfo | None] = {}

    def prune(self, save_id: SaveId, step: int, stored: Manifest) -> None:
        """Prune after the save `save_id` has committed `stored` at `step`."""
        fencing.require_newest(self._root, save_id.generation, save_id.attempt)
        self._checkpoints[step] = _info_of(stored)
        self._remove_leftovers(step, save_id)
        present = step_folders.step_folders(self._root)
        for other in present:
            if other not in self._checkpoints:
                self._inspect(other, save_id)
        ours = {
            s: info.metrics for s in present if s <= step and (info := self._checkpoints.get(s))
        }
        for old in sorted(ours.keys() - steps_to_keep(ours, self._keep)):
            # The manifest is removed first, so that a crash leaves what looks like a partial save.
            self._folder(old).remove(manifest.NAME)
            if info := self._checkpoints.pop(old):
                for name in info.files:
                    self._folder(old).remove(name)
            self._remove_leftovers(old, save_id)

    def _inspect(self, step: int, save_id: SaveId) -> None:
        if self._folder(step).is_link():  # The link points to another run's checkpoint.
            self._checkpoints[step] = None
            return
        if self._folder(step).size(manifest.NAME) is None:
            self._remove_leftovers(step, save_id)
            return
        try:
            self._checkpoints[step] = _info_of(manifest.read(self._folder(step)))
        except (DamagedCheckpoint, NewerFormat):
            self._checkpoints[step] = None
        if self._checkpoints[step]:
            self._remove_leftovers(step, save_id)

    def _remove_leftovers(self, step: int, save_id: SaveId) -> None:
        """Remove the files of earlier saves that the step's manifest does not name."""
        folder, info = self._folder(step), self._checkpoints.get(step)
        for name in folder.entries():
            written_by = step_folders.save_id_of(name)
            abandoned = written_by and written_by < save_id and not (info and name in info.files)
            if abandoned or _DRAFT.fullmatch(name) or (name == step_folders.FINISHED and not info):
                folder.remove(name)
        if not info:
            folder.remove_if_empty()

    def _folder(self, step: int) -> Folder:
        return self._root / step_folders.step_name(step)


def _info_of(stored: Manifest) -> _CheckpointInfo | None:
    return (
        _CheckpointInfo(frozenset(stored.files), stored.origin.metrics) if stored.origin else None
    )
