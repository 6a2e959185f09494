"""Making sure that no process outlives the one that started it."""

import contextlib
import ctypes
import os
import signal
import socket
import sys
from collections.abc import Iterable
from pathlib import Path

# A scheduler may signal every process of a job at once. Only the launcher acts on these.
STOP_SIGNALS = frozenset({signal.SIGINT, signal.SIGTERM, signal.SIGHUP})

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PF_EXITING = 0x4


def python_command(module: str) -> list[str]:
    """Run one of elaunch's modules. -P keeps the user's files from shadowing what it imports."""
    return [sys.executable, "-P", "-u", "-m", module]


def adopt_orphans() -> None:
    """Descendants whose parent dies become our children, so none can slip away."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def is_exiting(pid: int) -> bool:
    """Whether the kernel is already tearing the process down, which can take seconds."""
    try:
        flags = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[6])
    except OSError:
        return True
    return bool(flags & _PF_EXITING)


def kill_children(spare: Iterable[int] = ()) -> None:
    """Kill and reap all descendants of a process that adopts orphans, bar `spare` and theirs."""
    import psutil

    spared = set(spare)
    while children := [c.pid for c in psutil.Process().children() if c.pid not in spared]:
        for pid in children:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for pid in children:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)


def signal_socket(signals: Iterable[signal.Signals]) -> socket.socket:
    """A socket that gets a byte for each signal, so that no work is done in a handler."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.detach(), warn_on_full_buffer=False)
    for number in signals:
        signal.signal(number, lambda *_: None)
    return reader


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"


def _prctl(option: int, value: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, ctypes.c_ulong(value), 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl failed")
