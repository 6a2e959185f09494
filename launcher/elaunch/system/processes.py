"""Making sure that no process outlives the one that started it."""

import contextlib
import ctypes
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from elaunch.protocol.errors import UsageError

LEAST_FILES = 56  # about what a launch with no rank uses
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_PTRACER = 0x59616D61
_PF_EXITING = 0x4
_AMPLE_FILES = 1 << 16  # a hard limit may be a billion, and some programs loop over all of those


def python_command(module: str) -> list[str]:
    """Run one of elaunch's modules. -P keeps the user's files from shadowing what it imports."""
    return [sys.executable, "-P", "-u", "-m", module]


def adopt_orphans() -> None:
    """Descendants whose parent dies become our children, so none can slip away."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent(by: signal.Signals = signal.SIGKILL) -> None:
    _prctl(_PR_SET_PDEATHSIG, by)


def wake_when_orphaned() -> None:
    """A process that a signal has stopped could not clear up after its parent."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)


def allow_tracing_from(pid: int) -> None:
    """Under Yama only an ancestor may read a process, and an agent is not its ranks' ancestor."""
    with contextlib.suppress(OSError):  # there is no Yama
        _prctl(_PR_SET_PTRACER, pid)


def check_file_limit() -> None:
    """With fewer, Ray may hang as it starts, with no error to show."""
    if (hard := resource.getrlimit(resource.RLIMIT_NOFILE)[1]) < LEAST_FILES:
        raise UsageError(
            f"the limit is {hard} open files, and a launch needs at least {LEAST_FILES}; raise it "
            "with `ulimit -n`"
        )


def raise_file_limit() -> tuple[int, int]:
    """For a process that holds descriptors for each rank or node. Returns the limits of before."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _AMPLE_FILES)), hard))
    return soft, hard


def state_of(pid: int) -> str:
    """The kernel's letter: T is stopped, D is in disk wait. Empty if the process is gone."""
    fields = _stat(pid)
    return fields[0].decode() if fields else ""


def is_exiting(pid: int) -> bool:
    """Whether the kernel is already tearing the process down, which can take seconds."""
    fields = _stat(pid)
    return not fields or bool(int(fields[6]) & _PF_EXITING)


def ancestors_of(pid: int) -> list[int]:
    """The parent first."""
    fields = _stat(pid)
    return [int(fields[1]), *ancestors_of(int(fields[1]))] if fields and int(fields[1]) else []


def children_of(pid: int) -> list[int]:
    """psutil's way reads every process of the host, so it is only the fallback."""
    children: list[int] = []
    if not os.path.exists("/proc/thread-self/children"):
        import psutil

        with contextlib.suppress(psutil.Error):
            children = [child.pid for child in psutil.Process(pid).children()]
        return children
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{thread}/children") as file:
                children += map(int, file.read().split())
    return children


def kill_children(spare: Callable[[int], bool] = lambda pid: False) -> None:
    """Kill and reap all descendants of a process that adopts orphans, bar `spare` and theirs."""
    while children := [pid for pid in children_of(os.getpid()) if not spare(pid)]:
        for pid in children:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for pid in children:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)


def signal_socket(signals: Iterable[int]) -> socket.socket:
    """A socket that gets a byte for each signal, so that no work is done in a handler."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    if (earlier := signal.set_wakeup_fd(writer.detach(), warn_on_full_buffer=False)) >= 0:
        os.close(earlier)
    for number in signals:
        signal.signal(number, lambda *_: None)
    return reader


def _stat(pid: int) -> list[bytes]:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return []


def _prctl(option: int, value: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, ctypes.c_ulong(value), 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl failed")
