"""A run's status, folded from its journal."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from elaunch.journal import jsonl
from elaunch.journal.goodput import GoodputLedger, Seconds
from elaunch.journal.jsonl import JournalRecord
from elaunch.journal.wording import incident_line, skip_line
from elaunch.protocol import entries
from elaunch.protocol.errors import UsageError
from elaunch.system import run_folder


@dataclass
class Status:
    launch: entries.Launched | None = None
    state: str = "starting"
    reason: str = ""
    exit_code: int | None = None
    attempt: int = 0
    next_attempt: int = 0
    world_size: int = 0
    step: int = 0
    good_step: int | None = None
    framework_checkpoint: str | None = None  # that of the good step, if an adapter told of it
    progress: entries.Progress | None = None
    workers: dict[int, tuple[int, str]] = field(default_factory=dict)  # pid and host, by rank
    incidents: list[tuple[float, entries.Incident]] = field(default_factory=list)
    warnings: list[tuple[float, str]] = field(default_factory=list)
    skipped: list[int] = field(default_factory=list)
    suspicion: entries.Incident | None = None  # of the running attempt
    snapshots: entries.SnapshotModeChanged | None = None
    nodes: entries.Membership | None = None
    ledger: GoodputLedger = field(default_factory=GoodputLedger)
    updated: float = field(default_factory=time.time)

    @property
    def is_alive(self) -> bool:
        return self.state in ("starting", "running")

    @property
    def kept_step(self) -> int | None:
        """Where the run would go on from, or None while its newest work stands."""
        return None if self.is_alive or self.state == "finished" else self.good_step or 0

    def goodput(self) -> Seconds | None:
        return self.ledger.seconds(self.kept_step)

    def apply(self, line: JournalRecord) -> None:
        self._note(line)
        self.ledger.apply(line)

    def _note(self, line: JournalRecord) -> None:
        self.updated = line.time
        match entry := line.entry:
            case entries.Launched():
                if self.launch and self.launch.run_id != entry.run_id:
                    self.incidents, self.warnings, self.skipped = [], [], []
                    self.ledger, self.framework_checkpoint = GoodputLedger(), None
                self.snapshots = self.nodes = None
                self.launch, self.state, self.reason, self.exit_code = entry, "starting", "", None
                self.step, self.good_step = entry.step, entry.step or None
                self.workers, self.progress, self.suspicion = {}, None, None
            case entries.AttemptStarted():
                self.attempt, self.next_attempt = entry.attempt, entry.attempt + 1
                self.world_size, self.workers = entry.world_size, {}
                self.step = self.good_step or 0
            case entries.RanksStarted():
                self.state = "running"
                self.workers |= {rank: (pid, entry.host) for rank, pid in entry.pids.items()}
            case entries.Resumed():
                self.step = entry.step
                if entry.source != entries.FROM_MEMORY:
                    self.good_step = entry.step
                    self.framework_checkpoint = entry.source if entry.by_framework else None
            case entries.CheckpointStored():
                self.step, self.good_step = max(self.step, entry.step), entry.step
                self.framework_checkpoint = entry.place
            case entries.SnapshotModeChanged():
                self.snapshots = entry
            case entries.Membership():
                self.nodes = entry
                self.workers = {} if entry.waiting else self.workers
            case entries.Incident():
                self.incidents.append((line.time, entry))
                self.suspicion = None
            case entries.HangSuspected():
                self.suspicion = entry.incident
                self.warnings.append((line.time, incident_line(entry.incident)))
            case entries.HangResolved():
                self.suspicion = None
            case entries.StepSkipped():
                self.skipped.append(entry.step)
                self.warnings.append((line.time, skip_line(entry.step)))
            case entries.Notice(warning=True):
                self.warnings.append((line.time, entry.text))
            case entries.Progress() if entry.attempt == self.attempt:
                self.progress, self.step = entry, max(self.step, entry.step)
            case entries.Ended():
                self.state, self.reason, self.exit_code = entry.state, entry.reason, entry.exit_code
                self.suspicion = None


def read(run_dir: Path, alive: bool | None = None) -> Status:
    """Unless it is given, the folder's lock tells whether the launcher is `alive`.

    A folder with no journal, or one that is not there, has no `launch`.
    """
    try:
        # Tested on both sides of the reading: a launcher may start or end in between.
        was_alive = run_folder.is_locked(run_dir) if alive is None else alive
        status = _fold(run_dir)
        if status.exit_code is None and not (was_alive or run_folder.is_locked(run_dir)):
            status.state = "dead"
    except OSError as error:
        raise UsageError(f"cannot read the run in {run_dir}: {error.strerror}") from None
    return status


def _fold(run_dir: Path) -> Status:
    segments = jsonl.segments(run_dir)
    status = Status()
    for segment in segments:
        for line in jsonl.read_events_briefly(run_dir, segment):
            status.apply(line)
        wanted = segment == segments[-1] or status.exit_code is None
        if wanted and (progress := jsonl.last_progress(run_dir, segment)):
            latest = max(status.updated, progress.time)
            status.apply(progress)
            status.updated = latest
    return status


def as_json(status: Status) -> dict[str, Any]:
    launch, progress, snapshots = status.launch, status.progress, status.snapshots
    seconds = status.goodput()
    groups = {
        rank: group for group in (progress.groups if progress else []) for rank in group.ranks
    }
    return {
        "state": status.state,
        "step": status.step,
        "world_size": status.world_size,
        "attempt": status.attempt,
        "ranks": [
            {
                "rank": rank,
                "pid": pid,
                "host": host,
                "step": groups[rank].step if rank in groups else status.step,
                "phase": groups[rank].phase if rank in groups else "starting",
            }
            for rank, (pid, host) in sorted(status.workers.items())
        ],
        "incidents": [
            {**msgspec.structs.asdict(incident), "time": when}
            for when, incident in status.incidents
        ],
        "warnings": [{"text": text, "time": when} for when, text in status.warnings],
        "skipped": status.skipped,
        "name": launch.name if launch else None,
        "run_id": launch.run_id if launch else None,
        "total_steps": progress.total if progress else None,
        "good_step": status.good_step,
        "snapshots": snapshots
        and {
            "mode": snapshots.mode,
            "reason": snapshots.reason,
            "step": progress.snapshot if progress and status.state == "running" else None,
        },
        "nodes": msgspec.to_builtins(status.nodes and msgspec.structs.asdict(status.nodes)),
        "goodput": seconds
        and {
            "share": round(seconds.share, 4),
            "seconds": {name: round(spent, 3) for name, spent in vars(seconds).items()},
        },
        "metrics": progress.metrics if progress else {},
        "checkpoint_url": launch.checkpoint_url if launch else None,
        "exit_code": status.exit_code,
        "reason": status.reason,
        "updated": status.updated,
    }
