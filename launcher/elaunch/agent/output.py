"""A rank's output: into its log file, and in whole lines to the console."""

import collections
import re
from collections.abc import Callable

from elaunch.agent.clues import Clues
from elaunch.agent.log_file import LogFile
from elaunch.events import Stream
from elaunch.redaction import quote, quote_end

_LONGEST_LINE = 1 << 16
_TAIL_BYTES = 1 << 13
_KEPT_BYTES = 2 * _TAIL_BYTES  # a secret at the tail's start is known only if it is whole
_TAIL_LINES = 30
_LONGEST_QUOTE = 1000
# What torch prints on every start when 127.0.0.1 has no name, and what gloo prints for JAX.
_CHATTER = re.compile(
    rb"^(\[W[^\n]*\[c10d\] The hostname of the client socket cannot be retrieved\. err=-?\d+"
    rb"|\[Gloo\] Rank \d+ is connected to \d+ peer ranks\.[^\n]*)\n",
    re.MULTILINE,
)


class RankLog:
    def __init__(self, file: LogFile, show: Callable[[Stream, bytes], None], clues: Clues) -> None:
        self.path, self.clues = file.path, clues
        self._file, self._show = file, show
        self._unfinished: dict[Stream, bytes] = collections.defaultdict(bytes)
        self._idle: set[Stream] = set()
        self._tail = b""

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
        lines = [line for line in quote_end(text, _TAIL_BYTES).splitlines() if line.strip()]
        return [quote(line, _LONGEST_QUOTE) for line in lines[-_TAIL_LINES:]]

    def flush(self) -> None:
        while self._unfinished:
            self._emit(*self._unfinished.popitem())

    def close(self) -> None:
        self.flush()
        self._file.close()

    def _emit(self, stream: Stream, data: bytes) -> None:
        if not data:
            return
        self._tail = (self._tail + data[-_KEPT_BYTES:])[-_KEPT_BYTES:]
        chatty = b"[c10d]" in data or b"[Gloo]" in data  # the pattern is slow on a flood
        if shown := _CHATTER.sub(b"", data) if chatty else data:
            self._show(stream, shown)
        self._file.write(data)
        self.clues.scan(data)
