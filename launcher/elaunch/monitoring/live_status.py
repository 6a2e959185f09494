"""The run as it stands: its status, and what only a running launcher keeps beside that."""

import time
from dataclasses import dataclass, field
from pathlib import Path

from elaunch.journal import jsonl
from elaunch.journal.jsonl import JournalRecord
from elaunch.journal.status import Status, read
from elaunch.protocol import entries

MOST_METRICS, LONGEST_NAME = 100, 200


@dataclass
class LiveStatus:
    status: Status = field(default_factory=Status)
    stored: tuple[float, entries.CheckpointStored] | None = None  # the last, and when
    metrics: dict[str, float | None] = field(default_factory=dict)  # of the present attempt
    sample: entries.RankSamples | None = None
    progressed: float = field(default_factory=time.time)  # when a step last ended, or the launch
    suspected: float = 0.0  # when the status's suspicion arose
    attended: float = field(default_factory=time.time)  # when the launcher's loop last came round

    def apply(self, line: JournalRecord) -> None:
        launch, step = self.status.launch, self.status.step
        self.status.apply(line)
        match entry := line.entry:
            case entries.Launched():
                self.progressed = line.time
                if launch and launch.run_id != entry.run_id:
                    self.stored = None
            case entries.AttemptStarted():
                self.metrics, self.sample = {}, None
            case entries.Progress() | entries.CheckpointStored():
                if self.status.step > step:
                    self.progressed = line.time
                if isinstance(entry, entries.CheckpointStored):
                    self.stored = line.time, entry
            case entries.StepMetrics():
                for name, value in entry.metrics.items():
                    has_room = name in self.metrics or len(self.metrics) < MOST_METRICS
                    if has_room and len(name) <= LONGEST_NAME:
                        self.metrics[name] = value
            case entries.RankSamples():
                self.sample = entry
            case entries.HangSuspected():
                self.suspected = line.time


def of_earlier_launches(run_dir: Path) -> LiveStatus:
    segments = jsonl.segments(run_dir)
    if not segments:
        return LiveStatus()
    live_status = LiveStatus(read(run_dir))
    for segment in reversed(segments):
        for line in jsonl.read_events(run_dir, segment):
            if isinstance(line.entry, entries.CheckpointStored):
                live_status.stored = line.time, line.entry
        if live_status.stored:
            break
    return live_status
