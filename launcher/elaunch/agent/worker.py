"""The agent's ends of one rank's pipes, page and channel."""

import os
import socket
from dataclasses import dataclass

from elaunch.agent.output import RankLog, Stream
from elaunch.channel import Channel
from elaunch.events import RankMessage
from elaunch.worker.page import Page

_PIPE_BYTES = 1 << 20  # as much as a pipe can be made to hold


@dataclass
class Worker:
    page: Page
    channel: Channel[RankMessage]
    pipes: dict[int, Stream]  # by descriptor
    log: RankLog
    pid: int | None = None
    exited: bool = False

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


def connect_worker(log: RankLog) -> tuple[Worker, list[int]]:
    """A worker, and the other ends for its process, in the order that `Spawn` takes them."""
    (stdout, their_stdout), (stderr, their_stderr) = os.pipe(), os.pipe()
    for descriptor in (stdout, stderr):
        os.set_blocking(descriptor, False)
    page = Page.new_descriptor()
    ours, theirs = socket.socketpair()
    worker = Worker(Page(page), Channel(ours, RankMessage), {stdout: 1, stderr: 2}, log)
    return worker, [their_stdout, their_stderr, page, theirs.detach()]
