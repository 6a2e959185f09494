"""A rank's output: into its log file, and in whole lines to the console."""

import collections
import contextlib
import queue
import re
import threading
from pathlib import Path
from typing import Literal

from elaunch.channel import Channel
from elaunch.events import Output
from elaunch.text import redact

Stream = Literal[1, 2]

_LONGEST_LINE = 1 << 16
_TAIL_BYTES = 1 << 13
_TAIL_LINES = 30
_MAX_BACKLOG = 64 << 20
# What torch prints on every start when 127.0.0.1 has no name, and what gloo prints for JAX.
_CHATTER = re.compile(
    rb"^(\[W[^\n]*\[c10d\] The hostname of the client socket cannot be retrieved\. err=-?\d+"
    rb"|\[Gloo\] Rank \d+ is connected to \d+ peer ranks\.[^\n]*)\n",
    re.MULTILINE,
)


class Console:
    """Forwards output to the launcher. One that has stopped reading blocks no rank."""

    def __init__(self, path: str) -> None:
        self._launcher: Channel[None] = Channel.connect(path, None)
        self._queue: queue.Queue[Output] = queue.Queue()
        self._queued = self._sent = 0  # in bytes; each has one writer
        self._dropping = False
        threading.Thread(target=self._forward, name="console", daemon=True).start()

    def write(self, stream: Stream, data: bytes) -> None:
        behind = self._queued - self._sent > _MAX_BACKLOG
        if behind and not self._dropping:
            self._queue.put(Output(2, b"elaunch: the console is too far behind; see the logs\n"))
        self._dropping = behind
        if not behind and (data := _CHATTER.sub(b"", data)):
            self._queued += len(data)
            self._queue.put(Output(stream, data))

    def flush(self) -> None:
        self._queue.join()

    def _forward(self) -> None:
        while True:
            output = self._queue.get()
            self._launcher.send(output)
            self._sent += len(output.data)
            self._queue.task_done()


class RankLog:
    def __init__(self, path: Path, console: Console) -> None:
        self.path = path
        self._console = console
        self._unfinished: dict[Stream, bytes] = collections.defaultdict(bytes)
        self._idle: set[Stream] = set()
        self._tail = b""
        self._file = None
        # A full disk costs the log, not the run.
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("ab", buffering=0)

    def write(self, stream: Stream, data: bytes) -> None:
        data = self._unfinished[stream] + data
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if len(data) - end > _LONGEST_LINE:
            end = len(data)
        self._unfinished[stream] = data[end:]
        self._idle.discard(stream)
        self._emit(stream, data[:end])

    def flush_idle(self) -> None:
        """Show a line, such as a prompt, that was left unfinished since the call before."""
        for stream in self._idle:
            self._emit(stream, self._unfinished.pop(stream, b""))
        self._idle = set(self._unfinished)

    def last_lines(self) -> list[str]:
        text = (_CHATTER.sub(b"", self._tail) + b"".join(self._unfinished.values())).decode(
            errors="replace"
        )
        return [redact(line) for line in text.splitlines() if line.strip()][-_TAIL_LINES:]

    def close(self) -> None:
        for stream, rest in self._unfinished.items():
            self._emit(stream, rest)
        if self._file:
            self._file.close()

    def _emit(self, stream: Stream, data: bytes) -> None:
        if not data:
            return
        self._tail = (self._tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        self._console.write(stream, data)
        if self._file:
            with contextlib.suppress(OSError):
                self._file.write(data)
