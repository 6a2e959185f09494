"""Writes one launch's journal and its mirror. A failure of either does not end the run.

The metrics of a long launch are thinned, so that the journal stays small.
"""

from collections.abc import Callable

from elaunch.checkpoint.storage import open_folder
from elaunch.journal import jsonl, mirror_writer
from elaunch.journal.jsonl import JournalRecord
from elaunch.launcher.request import LaunchRequest
from elaunch.protocol import entries, intervals
from elaunch.system.redaction import redact

_MOST_SHAPES = 1000
_URGENT = (
    entries.Incident
    | entries.HangSuspected
    | entries.Resumed
    | entries.RanksStarted
    | entries.Rewound
    | entries.CodeLoaded
)


class JournalRecorder:
    def __init__(self, request: LaunchRequest, warn: Callable[[str], None]) -> None:
        """Raises OSError if the run folder cannot be written."""
        self._request, self._warn = request, warn
        self._journal = jsonl.SegmentWriter(request.run.dir)
        self._mirroring: mirror_writer.MirrorWriter | None = None
        self._thinning = MetricThinner()
        self._failed = False

    def record(self, line: JournalRecord) -> None:
        try:
            if self._thinning.keeps(line):
                self._journal.append(line)
        except OSError as error:
            if not self._failed:
                self._warn(f"the journal cannot be written: {error.strerror}; training continues")
            self._failed = True
        run_dir, url = self._request.run.dir, self._request.checkpoint.url
        if isinstance(line.entry, entries.Launched) and mirror_writer.is_needed(run_dir, url):
            self._mirroring = mirror_writer.MirrorWriter(run_dir, open_folder(url), redact(url))
        elif self._mirroring and isinstance(line.entry, _URGENT):
            self._mirroring.hurry()

    def close(self, patience: float) -> None:
        self._journal.close()
        if self._mirroring and not self._mirroring.close(patience):
            self._warn("the end of the journal could not be copied to checkpoint.url")


class MetricThinner:
    """Keeps fewer metrics as a launch ages, but always keeps a new set of names or of NaNs.

    So a rare metric is kept whenever it comes, and so is the first NaN.
    """

    def __init__(self) -> None:
        self._began: float | None = None
        # The time when each set was last kept.
        self._kept: dict[tuple[int, frozenset[tuple[str, bool]]], float] = {}

    def keeps(self, line: JournalRecord) -> bool:
        self._began = self._began or line.time
        if not isinstance(entry := line.entry, entries.StepMetrics):
            return True
        finite = frozenset((name, value is not None) for name, value in entry.metrics.items())
        shape, gap = (entry.attempt, finite), intervals.history_gap(line.time - self._began)
        if shape in self._kept and 0 <= line.time - self._kept[shape] < gap:
            return False
        if len(self._kept) >= _MOST_SHAPES:
            self._kept.clear()
        self._kept[shape] = line.time
        return True
