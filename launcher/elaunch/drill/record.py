"""Reads what one of the drill's runs left in its folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from elaunch.checkpoint import manifest, step_folders
from elaunch.checkpoint.storage import Folder, open_folder
from elaunch.drill import faults
from elaunch.drill.workspace import CHECKPOINTS, CONSOLE
from elaunch.journal import jsonl, status
from elaunch.journal.wording import snapshots_line
from elaunch.protocol import entries

T = TypeVar("T")

_TAIL_BYTES, _TAIL_LINES = 1 << 14, 12


@dataclass(frozen=True)
class RunRecord:
    run_dir: Path
    status: status.Status  # a detailed one
    notes: list[faults.Note]

    def last_note(self, kind: type[T]) -> T | None:
        return next((note for note in reversed(self.notes) if isinstance(note, kind)), None)

    @property
    def ended(self) -> entries.Ended | None:
        return next((it.outcome for it in reversed(self.status.launches) if it.outcome), None)

    @property
    def resumes(self) -> list[entries.Resumed]:
        return [resumed for attempt in self.status.attempts.values() for resumed in attempt.resumes]

    def warnings(self) -> list[str]:
        """Return the distinct warnings. They explain, for example, why a restart used storage."""
        found = []
        for notice in self.status.notices:
            match notice:
                case entries.Notice(warning=True):
                    found.append(notice.text)
                case entries.SnapshotModeChanged() if notice.mode != "memory":
                    found.append(snapshots_line(notice))
        return list(dict.fromkeys(found))

    def final_checkpoint(self) -> Folder | None:
        """Return the checkpoint of the last committed step, or None if it was not stored."""
        root, ran = open_folder(self.run_dir / CHECKPOINTS), self.last_note(faults.RankSummary)
        is_stored = ran and ran.step in step_folders.committed_steps(root)
        return root / step_folders.step_name(ran.step) if ran and is_stored else None

    def final_loss(self) -> float | None:
        stored = self.final_checkpoint()
        origin = manifest.read(stored).origin if stored else None
        return origin.metrics.get("loss") if origin else None

    def console_tail(self) -> list[str]:
        with (self.run_dir / CONSOLE).open("rb") as file:
            file.seek(max(0, file.seek(0, 2) - _TAIL_BYTES))
            return file.read().decode(errors="replace").splitlines()[-_TAIL_LINES:]


def read(run_dir: Path) -> RunRecord:
    return RunRecord(run_dir, status.read(run_dir, detailed=True), faults.read_notes(run_dir))


def step_reached(run_dir: Path) -> int:
    segments = jsonl.segments(run_dir)
    line = jsonl.last_progress(run_dir, segments[-1]) if segments else None
    return line.entry.step if line and isinstance(line.entry, entries.Progress) else 0
