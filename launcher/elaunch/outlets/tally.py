"""The run as it stands: its status, and what only a running launcher keeps beside that."""

import time
from dataclasses import dataclass, field
from pathlib import Path

from elaunch import entries, journal
from elaunch.journal import Line
from elaunch.report.status import Status, read

MOST_METRICS, LONGEST_NAME = 100, 200


@dataclass
class Tally:
    status: Status = field(default_factory=Status)
    stored: tuple[float, entries.Stored] | None = None  # the last, and when
    metrics: dict[str, float | None] = field(default_factory=dict)  # of the present attempt
    sample: entries.Sampled | None = None
    progressed: float = field(default_factory=time.time)  # when a step last ended, or the launch
    suspected: float = 0.0  # when the status's suspicion arose
    attended: float = field(default_factory=time.time)  # when the launcher's loop last came round

    def apply(self, line: Line) -> None:
        launch, step = self.status.launch, self.status.step
        self.status.apply(line)
        match entry := line.entry:
            case entries.Launched():
                self.progressed = line.time
                if launch and launch.run_id != entry.run_id:
                    self.stored = None
            case entries.AttemptStarted():
                self.metrics, self.sample = {}, None
            case entries.Progress() | entries.Stored():
                if self.status.step > step:
                    self.progressed = line.time
                if isinstance(entry, entries.Stored):
                    self.stored = line.time, entry
            case entries.Measured():
                for name, value in entry.metrics.items():
                    has_room = name in self.metrics or len(self.metrics) < MOST_METRICS
                    if has_room and len(name) <= LONGEST_NAME:
                        self.metrics[name] = value
            case entries.Sampled():
                self.sample = entry
            case entries.Suspected():
                self.suspected = line.time


def of_earlier_launches(run_dir: Path) -> Tally:
    segments = journal.segments(run_dir)
    if not segments:
        return Tally()
    tally = Tally(read(run_dir))
    for segment in reversed(segments):
        for line in journal.read_events(run_dir, segment):
            if isinstance(line.entry, entries.Stored):
                tally.stored = line.time, line.entry
        if tally.stored:
            break
    return tally
