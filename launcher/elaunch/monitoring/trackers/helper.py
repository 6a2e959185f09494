"""The launcher's side of a tracker: it starts the helper process and passes records to it."""

import contextlib
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from elaunch.journal.jsonl import JournalRecord
from elaunch.monitoring.trackers.interface import TrackerInput, TrackerJob
from elaunch.protocol import entries
from elaunch.system import processes
from elaunch.system.background_queue import BackgroundQueue
from elaunch.system.channel import Channel
from elaunch.system.helper_processes import start_helper
from elaunch.system.redaction import scrubbed

_MOST_WAITING = 10_000
_FREQUENT = entries.Progress | entries.HistoryEntry


class TrackerHelper:
    def __init__(
        self,
        job: TrackerJob,
        opening: JournalRecord,
        signals: Iterable[int],
        tell: Callable[[entries.Notice], None],
    ) -> None:
        """`opening` begins the launch or a branch. The helper blocks `signals`.

        Any thread may call `tell`.
        """
        self._kind, self._tell = job.kind, tell
        ours, theirs = socket.socketpair()
        with theirs:
            # The clients' own output is dropped, because it can hold the URI with its password.
            module, log = "elaunch.monitoring.trackers.main", Path(os.devnull)
            self._process = start_helper(
                module, [theirs], [job.kind], signals, log, stdin=subprocess.DEVNULL
            )
        self.pid = self._process.pid
        self._channel = Channel[entries.Notice](ours, entries.Notice)
        self._has_warned = False
        self._queue = BackgroundQueue[TrackerInput](
            job.kind, self._deliver, _MOST_WAITING, lambda: self._warn("its process is stuck")
        )
        self._queue.force_put(TrackerInput(opening, job))
        self._reader = threading.Thread(target=self._read, name=job.kind, daemon=True)
        self._reader.start()

    def observe(self, record: JournalRecord) -> None:
        put = self._queue.put if isinstance(record.entry, _FREQUENT) else self._queue.force_put
        put(TrackerInput(record))
        if isinstance(record.entry, entries.Ended):
            self._queue.force_put(TrackerInput(None))

    def close(self, deadline: float) -> None:
        """The helper soon gives up on a dead server, so `deadline` is for a long backlog."""
        self._queue.force_put(TrackerInput(None))
        self._reader.join(max(0.0, deadline - time.monotonic()))
        if self._reader.is_alive():
            self._warn("the launch has ended before all was sent")
            # wandb's service would outlive the helper for as long as its server is down.
            for pid in processes.children_of(self.pid):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            self._process.kill()
            self._reader.join(1)
        self._queue.close(1)
        self._channel.close()

    def _deliver(self, message: TrackerInput) -> None:
        with contextlib.suppress(OSError):
            self._channel.send(message)

    def _read(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._tell(scrubbed(self._channel.receive()))
        if self._process.wait():
            self._warn("its process has died")

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            text = (
                f"monitor.{self._kind} is behind: {reason}. The next launch sends what is missing"
            )
            self._tell(entries.Notice(text, warning=True))
