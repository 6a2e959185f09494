"""Runs each check in a process of its own, which may crash or hang, and cleans up after it."""

import contextlib
import os
import resource
import signal
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NoReturn

from elaunch.doctor.results import (
    Check,
    CheckMessage,
    CheckResult,
    FoundDevices,
    ScratchFolder,
    failure,
    warning,
)
from elaunch.protocol.exit_codes import describe_exit
from elaunch.protocol.text import format_duration
from elaunch.system import processes
from elaunch.system.channel import Channel, readable
from elaunch.system.memory import memfd_create

_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_CLEANUP_LIMIT = 10.0
_KILL_LIMIT = 5.0  # a process that is stuck in a driver may never die
_POLL = 0.01
_OUTPUT_BYTES = 1 << 16


class ChecksInterrupted(Exception):
    """The doctor received signal `number`, and has cleaned up."""

    def __init__(self, number: int) -> None:
        self.number = number


@dataclass
class _CheckState:
    devices: FoundDevices | None = None
    scratch: ScratchFolder | None = None


class CheckRunner:
    """Takes over this process's signals and children. `show` gets each result as it arrives."""

    def __init__(self, show: Callable[[CheckResult], None]) -> None:
        self._show = show
        # Leave ignored signals ignored, such as SIGHUP under nohup.
        self._stops = {each for each in _STOPS if signal.getsignal(each) != signal.SIG_IGN}
        self._signals = processes.signal_socket({*self._stops, signal.SIGCHLD})
        self._stopping: int | None = None
        self._unkillable: set[int] = set()  # children that SIGKILL did not end
        processes.adopt_orphans()

    def run(self, check: Check) -> FoundDevices | None:
        """Run a check, and return the devices that it reported. Raises ChecksInterrupted."""
        state, problem = _CheckState(), "was cut short"
        try:
            problem = self._run_in_child(check, state, stoppable=True)
        finally:
            left = problem and not self._clean_up(check, state.scratch)
        if problem and not self._stopping:
            self._show(failure(check.name, f"the check {problem}", check.fix))
        if left and state.scratch:
            summary = f"could not remove {state.scratch.shown}, which the check may have made"
            self._show(warning(check.name, summary, "remove it by hand"))
        if self._stopping:
            raise ChecksInterrupted(self._stopping)
        return state.devices

    def _clean_up(self, check: Check, scratch: ScratchFolder | None) -> bool:
        """Remove the folder in a child process, since what hung the check may hang this too."""

        def body() -> Iterator[CheckMessage]:
            if scratch and check.cleanup:
                check.cleanup(os.fsdecode(scratch.path))
            yield from ()

        cleanup = Check(check.name, body, check.fix, min(check.limit, _CLEANUP_LIMIT))
        return not scratch or not self._run_in_child(cleanup, _CheckState(), stoppable=False)

    def _run_in_child(self, check: Check, state: _CheckState, stoppable: bool) -> str:
        """Return what went wrong, or the empty string."""
        with contextlib.ExitStack() as held:
            try:
                ours, theirs = map(held.enter_context, socket.socketpair())
                output = memfd_create("elaunch-doctor")
                held.callback(os.close, output)
                pid = os.fork()
            except OSError as error:
                return f"could not start ({error.strerror}); see `ulimit -n` and `ulimit -u`"
            if not pid:
                self._child_main(check, Channel(theirs, CheckMessage), output)
            channel: Channel[CheckMessage] = Channel(ours, CheckMessage)
            code, deadline = None, time.monotonic() + check.limit
            try:
                while code is None:
                    self._wait(channel, deadline)
                    ended, status = os.waitpid(pid, os.WNOHANG)
                    code = os.waitstatus_to_exitcode(status) if ended else None
                    if self._receive(channel, state):
                        deadline = time.monotonic() + check.limit
                    if code is None and self._stopping and stoppable:
                        return "was cut short"
                    if code is None and time.monotonic() >= deadline:
                        return f"got no answer in {format_duration(check.limit)}"
            finally:
                if code is None:
                    os.kill(pid, signal.SIGKILL)
                self._end_children(check.grace)
            return _describe_crash(code, output) if code else ""

    def _wait(self, channel: Channel[CheckMessage], deadline: float) -> None:
        wait = max(0, deadline - time.monotonic())
        if self._signals in readable([self._signals, channel], wait):
            received = self._stops.intersection(self._signals.recv(4096))
            self._stopping = self._stopping or min(received, default=None)

    def _receive(self, channel: Channel[CheckMessage], state: _CheckState) -> bool:
        messages = channel.available()
        for message in messages:
            if isinstance(message, FoundDevices):
                state.devices = message
            elif isinstance(message, ScratchFolder):
                state.scratch = message
        # Show results last, since that fails if the reader of our output has gone.
        for message in messages:
            if isinstance(message, CheckResult):
                self._show(message)
        return bool(messages)

    def _end_children(self, grace: float) -> None:
        """Kill the children after `grace`. Unlike `processes.kill_children`, this has a timeout."""
        began = time.monotonic()
        while children := set(processes.children_of(os.getpid())) - self._unkillable:
            waited = time.monotonic() - began
            for pid in children:
                if not os.waitpid(pid, os.WNOHANG)[0] and waited >= grace:
                    os.kill(pid, signal.SIGKILL)
            if waited > grace + _KILL_LIMIT:
                self._unkillable |= children
            time.sleep(_POLL)

    def _child_main(self, check: Check, channel: Channel[CheckMessage], output: int) -> NoReturn:
        code = 1
        try:
            os.setsid()  # only the parent handles Ctrl-C
            processes.die_with_parent()
            signal.set_wakeup_fd(-1)
            for number in (*self._stops, signal.SIGCHLD):
                signal.signal(number, signal.SIG_DFL)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(output, 1)
            os.dup2(output, 2)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash leaves no file
            for message in check.body():
                channel.send(message)
            code = 0
        except BaseException as error:
            # The parent quotes the last line.
            summary = failure(check.name, f"{type(error).__name__}: {error}", "").summary
            os.write(output, f"\n{summary}".encode())
        finally:
            os._exit(code)


def _describe_crash(code: int, output: int) -> str:
    start = max(0, os.fstat(output).st_size - _OUTPUT_BYTES)
    lines = os.pread(output, _OUTPUT_BYTES, start).decode(errors="replace").strip().splitlines()
    return ": ".join(["failed" if code == 1 else describe_exit(code), *lines[-1:]])
