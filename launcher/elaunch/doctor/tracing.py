"""Reading the stacks of a process that stands where a rank does: beside the reader, not below."""

import faulthandler
import multiprocessing
import os
import signal
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

from elaunch.agent import stacks
from elaunch.doctor.results import Check, CheckResult, failure, ok, warning
from elaunch.system import processes
from elaunch.system.memory import memfd_create
from elaunch.system.status_page import STACKS_SIGNAL

_YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")
_ALLOW = (
    "allow ptrace: docker's --cap-add=SYS_PTRACE, or SYS_PTRACE in a pod's "
    "securityContext.capabilities.add"
)


def check() -> Check:
    return Check("ptrace", _ptrace, _ALLOW, limit=60)


def _ptrace() -> Iterator[CheckResult]:
    page_file = memfd_create("elaunch-doctor")
    ready, tell = multiprocessing.Pipe(duplex=False)
    # The runner ends it, with all else that a check leaves.
    rank = multiprocessing.get_context("fork").Process(target=_stand_in, args=(page_file, tell))
    rank.start()
    yield _read(ready.recv(), page_file)


def _stand_in(page_file: int, tell: Connection) -> None:
    processes.die_with_parent()
    faulthandler.register(STACKS_SIGNAL, page_file, all_threads=True)
    processes.allow_tracing_from(os.getppid())
    tell.send(os.getpid())
    while True:
        signal.pause()


def _read(pid: int, page_file: int) -> CheckResult:
    if not (refusal := _refusal(pid, native=False)):
        if refusal := _refusal(pid, native=True):
            summary = f"Python's stacks can be read, but `elaunch stacks --native` fails: {refusal}"
            return warning("ptrace", summary, _fix(refusal))
        return ok("ptrace", "py-spy reads a rank's stacks, native frames too")
    try:
        stacks.from_faulthandler(pid, page_file)
    except stacks.StacksUnavailable as error:
        summary = f"no stacks can be read: {refusal}; and by faulthandler, {error}"
        return failure("ptrace", summary, _fix(refusal))
    summary = f"stacks come from faulthandler, which cannot read a frozen rank: {refusal}"
    return warning("ptrace", summary, _fix(refusal))


def _refusal(pid: int, native: bool) -> str | None:
    try:
        threads = stacks.from_py_spy(pid, native)
    except stacks.StacksUnavailable as error:
        return str(error)
    functions = {frame.function for thread in threads for frame in thread.frames}
    return None if _stand_in.__name__ in functions else "py-spy read the wrong frames"


def _fix(refusal: str) -> str:
    if refusal.startswith(("py-spy is not installed", "py-spy cannot run")):
        return "pip install --force-reinstall py-spy"
    scope = int(_YAMA.read_text()) if _YAMA.exists() else 0
    if scope > 1:
        return f"sysctl kernel.yama.ptrace_scope=1 (it is {scope}; to leave 3 takes a reboot)"
    # py-spy words a denial in many ways, and a Python that it does not know in the same ones.
    return f"{_ALLOW}; if it is allowed, pip install --upgrade py-spy"
