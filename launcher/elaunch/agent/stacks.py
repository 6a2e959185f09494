"""Reads a process's stacks from outside: with py-spy, or with faulthandler if ptrace is denied."""

import contextlib
import mmap
import os
import re
import shutil
import subprocess
import sysconfig
import time

import msgspec

from elaunch.protocol.diagnostics import Frame, ThreadStack
from elaunch.protocol.text import encodable
from elaunch.system import processes
from elaunch.system.status_page import STACKS_SIGNAL

_SPY_TIMEOUT, _NATIVE_TIMEOUT = 5.0, 30.0
_SPY_TRIES = 3  # a running process may change under a read that does not pause it
_HANDLER_WAIT, _HANDLER_POLL = 1.0, 0.02
_DUMP_BYTES = 1 << 20
_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+|\?+) in (.*)')


class StacksUnavailable(Exception):
    """The stacks cannot be read. The message says why."""


class _SpyFrame(msgspec.Struct):
    name: str
    filename: str
    line: int


class _SpyThread(msgspec.Struct):
    frames: list[_SpyFrame]
    thread_name: str | None = None
    os_thread_id: int | None = None


def from_py_spy(pid: int, native: bool) -> tuple[ThreadStack, ...]:
    search = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    program = shutil.which("py-spy", path=search)
    if program is None:
        raise StacksUnavailable("py-spy is not installed")
    command = [program, "dump", "--json", f"--pid={pid}", "--native" if native else "--nonblocking"]
    for _ in range(_SPY_TRIES):
        try:
            timeout = _NATIVE_TIMEOUT if native else _SPY_TIMEOUT
            done = subprocess.run(command, capture_output=True, timeout=timeout)
        except subprocess.TimeoutExpired:
            raise StacksUnavailable("py-spy timed out") from None
        except OSError as error:
            raise StacksUnavailable(f"py-spy cannot run: {error.strerror}") from None
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
            threads = msgspec.json.decode(done.stdout, type=list[_SpyThread])
            # The oldest thread comes last, and the main one does not always have a name.
            threads.reverse()
            threads.sort(key=lambda t: t.os_thread_id != pid and t.thread_name != "MainThread")
            return tuple(
                ThreadStack(
                    t.thread_name or "",
                    tuple(Frame(f.name, f.filename, f.line) for f in t.frames),
                    blocked=bool(t.os_thread_id and processes.is_blocked(pid, t.os_thread_id)),
                )
                for t in threads
            )
    stderr = done.stderr.decode(errors="replace").strip()
    denied = "permission denied" in stderr.lower()  # py-spy prints this only below its first line
    reason = "permission denied" if denied else stderr.partition("\n")[0][:100]
    raise StacksUnavailable(f"py-spy: {reason.removeprefix('Error: ')}")


def from_faulthandler(pid: int, page_file: int) -> tuple[ThreadStack, ...]:
    """Works for a rank or its forks. They share the page's file, so ask one process at a time."""
    if not processes.has_handler(pid, STACKS_SIGNAL):  # the signal would kill it
        raise StacksUnavailable("it has no handler that dumps its stacks")
    os.ftruncate(page_file, mmap.PAGESIZE)
    os.lseek(page_file, mmap.PAGESIZE, os.SEEK_SET)
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, STACKS_SIGNAL)
    dump, deadline = b"", time.monotonic() + _HANDLER_WAIT
    while time.monotonic() < deadline:
        time.sleep(_HANDLER_POLL)
        before, dump = dump, os.pread(page_file, _DUMP_BYTES, mmap.PAGESIZE)
        if dump == before and dump.endswith(b"\n"):
            break
    threads = [
        ThreadStack("", tuple(map(_frame, _DUMPED_FRAME.findall(text))))
        for text in reversed(dump.decode(errors="replace").split("\n\n"))
    ]
    if not any(thread.frames for thread in threads):
        raise StacksUnavailable("it did not answer a signal")
    return tuple(threads)


def _frame(fields: tuple[str, str, str]) -> Frame:
    file, line, function = (encodable(_unescaped(field)) for field in fields)
    return Frame(function, file, int(line) if line.isdecimal() else 0)


def _unescaped(text: str) -> str:
    """Undo the escapes of faulthandler, which writes only ASCII."""
    escape = r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U(000[0-9a-f]{5}))"
    return re.sub(escape, lambda match: chr(int("".join(match.groups("")), 16)), text)
