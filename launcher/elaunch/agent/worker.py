"""The agent's ends of one rank's pipes, page and channel."""

import json
import os
import queue
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from elaunch import processes
from elaunch.agent.clues import Clues
from elaunch.agent.log_file import LogFile
from elaunch.agent.output import RankLog
from elaunch.channel import Channel
from elaunch.events import Answer, Position, Raised, RankMessage, Stream, Work
from elaunch.plan import Diagnosis
from elaunch.redaction import quote, quote_end
from elaunch.status_page import Page
from elaunch.text import encodable
from elaunch.worker.link import MAX_SUMMARY, MAX_TRACEBACK

_PIPE_BYTES = 1 << 20  # as much as a pipe can be made to hold
_MOST_RECORDED = 1 << 20


@dataclass
class Worker:
    page: Page
    page_file: int
    channel: Channel[RankMessage]
    pipes: dict[int, Stream]  # by descriptor
    log: RankLog
    error_file: Path
    pid: int | None = None
    exit_code: int | None = None
    answers: queue.SimpleQueue[Answer] = field(default_factory=queue.SimpleQueue)

    def position(self) -> Position:
        return self.page.position(stopped=bool(self.pid and processes.state_of(self.pid) == "T"))

    def work(self) -> Work:
        """Outside a `job.steps` loop, the optimizer's steps are all there is to count."""
        if stint := self.page.stint(0):
            return Work(stint.steps, stint.first + stint.rest)
        return Work(self.page.counts().optimizer_steps, time.monotonic())

    def recorded_error(self, when: float) -> Raised | None:
        """What torch's `@record` wrote, perhaps in a child of the rank."""
        try:
            with self.error_file.open("rb") as file:
                record = json.loads(file.read(_MOST_RECORDED))["message"]
            summary, traceback = str(record["message"]), str(record["extraInfo"]["py_callstack"])
        except (OSError, ValueError, LookupError, TypeError):
            return None
        summary = quote(encodable(summary), MAX_SUMMARY)
        return Raised(when, summary, quote_end(encodable(traceback), MAX_TRACEBACK))

    def read_pipe(self, descriptor: int) -> bool:
        """False once nothing can write to it any more."""
        try:
            data = os.read(descriptor, _PIPE_BYTES)
        except BlockingIOError:
            return True
        self.log.write(self.pipes[descriptor], data)
        return bool(data)

    def drain_pipes(self) -> None:
        for descriptor in self.pipes:
            self.read_pipe(descriptor)

    def close(self) -> None:
        self.drain_pipes()
        for descriptor in self.pipes:
            os.close(descriptor)
        self.log.close()
        self.channel.close()
        self.page.close()
        os.close(self.page_file)


def connect_worker(
    rank: int,
    log_path: Path,
    error_file: Path,
    show: Callable[[Stream, bytes], None],
    settings: Diagnosis,
) -> tuple[Worker, list[int]]:
    """A worker, and the other ends for its process, in the order that `Spawn` takes them."""
    (stdout, their_stdout), (stderr, their_stderr) = os.pipe(), os.pipe()
    for descriptor in (stdout, stderr):
        os.set_blocking(descriptor, False)
    page_file = Page.new_descriptor()
    page = Page(page_file)

    def progress() -> int:
        """Only what the rank counts as it happens, which is in order with its output."""
        counts = page.counts()
        return counts.moves + counts.beats

    clues = Clues(rank, settings.causes, progress)
    log = RankLog(LogFile(log_path, settings.log_size), show, clues)
    ours, theirs = socket.socketpair()
    worker = Worker(
        page, page_file, Channel(ours, RankMessage), {stdout: 1, stderr: 2}, log, error_file
    )
    return worker, [their_stdout, their_stderr, os.dup(page_file), theirs.detach()]
