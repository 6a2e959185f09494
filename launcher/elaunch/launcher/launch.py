"""One launch, from taking the run folder to reaping the last process."""

import contextlib
import os
import select
import signal
import socket
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from elaunch import entries, journal, processes
from elaunch.channel import Channel
from elaunch.entries import Ended, Entry
from elaunch.errors import UsageError
from elaunch.events import Output, Signalled, Stacks
from elaunch.launcher import resume
from elaunch.launcher.children import Children, listen, make_node_dir
from elaunch.launcher.control import Control
from elaunch.launcher.request import Request
from elaunch.plan import Plan, Run
from elaunch.text import encodable, redact

_REDRAW_INTERVAL = 1.0
_LAST_WORDS = 2.0  # how long a launcher that was told to stop waits for its console
_LOG_TAIL_LINES = 8


class Display(Protocol):
    def show(self, entry: Entry) -> None: ...
    def relay(self, output: Output) -> None: ...
    def redraw(self) -> None: ...
    def flush(self, timeout: float | None) -> None: ...


class Outcome(NamedTuple):
    exit_code: int
    signal: int | None  # that asked for a stop, even if the run finished all the same


def launch(request: Request, display: Display) -> Outcome:
    if request.logs.dir:
        _make_log_dir(request.logs.dir)
    lock = resume.lock_run_dir(request.run_dir)
    try:
        takeover = resume.take_over(request)
        with contextlib.closing(_Launch(request, takeover, display)) as running:
            return running.run()
    finally:
        os.close(lock)


class _Launch:
    def __init__(self, request: Request, takeover: resume.Takeover, display: Display) -> None:
        self._request, self._takeover, self._display = request, takeover, display
        self._log = request.run_dir / resume.LOGS / "launcher.log"
        try:
            self._log.parent.mkdir(exist_ok=True)
            self._log.touch()
            (request.run_dir / resume.CONFIG_FILE).write_text(request.config_yaml, "utf-8")
            self._journal = journal.Writer(request.run_dir)
        except OSError as error:
            raise resume.unwritable(request.run_dir, error) from None
        self._journal_failed = False
        self._has_attempt = False
        self._stopping: int | None = None  # by this signal
        self._consoles: list[Channel[Output]] = []

    def close(self) -> None:
        self._journal.close()

    def run(self) -> Outcome:
        request, takeover = self._request, self._takeover
        # nohup ignores SIGHUP, and means it.
        wanted = set(request.workers.signals) - (
            {signal.SIGHUP} if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else set()
        )
        signals = processes.signal_socket({*wanted, signal.SIGCHLD})
        run = Run(
            takeover.run_id,
            os.path.abspath(request.run_dir),
            takeover.generation,
            request.experiment,
            request.timeouts,
            request.checkpoints,
            request.replay,
            os.getpid(),
            request.resume,
            time.time(),
        )
        plan = Plan(
            run,
            request.restarts,
            request.diagnosis,
            request.workers_per_node,
            request.workers,
            request.logs,
            takeover.first_attempt,
            make_node_dir(),
        )
        self._announce(plan)
        with listen(plan.console_socket) as console, listen(plan.control_socket) as requests:
            control = Control(requests)
            children = Children(plan, request.target, request.variables, self._log)
            try:
                while not (ended := self._turn(children, signals, console, control)):
                    self._display.redraw()
            finally:
                children.end()
        self._relay_output()
        self._record(ended)
        if request.resume == "never" and ended.state != "finished":
            self._record(entries.Notice("to resume, leave out run.resume=never: it starts over"))
        # A pager may be slow to take the rest. That wait must be one that a signal can end.
        for number in wanted:
            signal.signal(number, signal.SIG_DFL)
        with contextlib.suppress(BlockingIOError):
            late = set(signals.recv(4096, socket.MSG_DONTWAIT)) & wanted
            self._stopping = self._stopping or min(late, default=None)
        self._display.flush(_LAST_WORDS if self._stopping else None)
        return Outcome(ended.exit_code, self._stopping)

    def _announce(self, plan: Plan) -> None:
        run = plan.run
        self._record(
            entries.Launched(
                run.id,
                self._request.name,
                socket.gethostname(),
                os.getpid(),
                run.generation,
                self._request.experiment,
                redact(run.checkpoints.url),
                self._takeover.step,
                plan.control_socket,
            )
        )
        for text in (*self._request.notices, *self._takeover.notices):
            self._record(entries.Notice(text))

    def _turn(
        self, children: Children, signals: socket.socket, console: socket.socket, control: Control
    ) -> Ended | None:
        sources: list[Any] = [signals, console, children.supervisor, *self._consoles]
        ready = select.select(sources + control.sources(), [], [], _REDRAW_INTERVAL)[0]
        for wanted in control.requests(ready):
            children.supervisor.send(wanted)
        if console in ready:
            self._consoles.append(Channel(console.accept()[0], Output))
        # Output comes first, so that a rank's last words stand before the news of its end.
        self._relay_output()
        for entry in children.supervisor.available():
            if isinstance(entry, Ended):
                return entry
            if not isinstance(entry, Stacks):
                self._record(entry)
            elif entry.attempt is None:
                control.answer(entry)
            else:
                self._keep_stacks(entry.attempt, entry.text)
        if children.supervisor.closed:
            return self._lost("the supervisor or its Ray")
        for number in signals.recv(4096) if signals in ready else b"":
            if number != signal.SIGCHLD and (ended := self._stop(children, number)):
                return ended
            if (children.revive_fork_server() or -1) >= 0:
                return self._lost("the fork server")
        return None

    def _stop(self, children: Children, number: int) -> Ended | None:
        interrupt = number == signal.SIGINT
        if not self._has_attempt or (interrupt and self._stopping):
            reason = "stopped at once; run the same command to go on"
            return (
                Ended("interrupted", 130, reason) if interrupt else Ended("preempted", 75, reason)
            )
        if not self._stopping:
            self._stopping = number
            children.supervisor.send(Signalled(interrupt, number))
            again = "; Ctrl-C again stops at once, without saving" if interrupt else ""
            self._record(entries.Notice(f"stopping{again}"))
        return None

    def _lost(self, what: str) -> Ended:
        tail = "".join(f"\n{line}" for line in _last_lines(self._log))
        return Ended("failed", 1, f"{what} died; run the same command to go on. {self._log}:{tail}")

    def _relay_output(self) -> None:
        for console in self._consoles:
            for output in console.available():
                self._display.relay(output)
            if console.closed:
                console.close()
        self._consoles = [console for console in self._consoles if not console.closed]

    def _keep_stacks(self, attempt: int, text: str) -> None:
        path = self._request.run_dir / entries.stacks_file(attempt)
        with contextlib.suppress(OSError):  # the incident itself holds the most telling ones
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(redact(encodable(text)) + "\n", "utf-8")

    def _record(self, entry: Entry) -> None:
        self._has_attempt |= isinstance(entry, entries.AttemptStarted)
        self._display.show(entry)
        try:
            self._journal.append(entry)
        except OSError as error:
            if not self._journal_failed:
                text = f"the journal cannot be written: {error.strerror}; training goes on"
                self._display.show(entries.Notice(text, warning=True))
            self._journal_failed = True


def _make_log_dir(folder: str) -> None:
    """Output that is redirected there would otherwise vanish without a word."""
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(
            f"cannot write to {folder}: {error.strerror}. Choose another --log-dir (logs.dir)"
        ) from None


def _last_lines(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").splitlines()[-_LOG_TAIL_LINES:]
    except OSError:
        return []
