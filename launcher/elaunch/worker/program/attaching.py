"""In a Python that a rank's program started: become the rank once it trains, and report its end.

It does what `boot` does for a script, but from the side, since Python itself runs the script here.
"""

import atexit
import collections
import contextlib
import faulthandler
import functools
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from types import FrameType, TracebackType
from typing import Any

import elaunch
from elaunch.protocol.commands import StepOrder
from elaunch.protocol.events import ExitCalled, Stage
from elaunch.protocol.plan import RankContext
from elaunch.system import processes
from elaunch.system.channel import Channel
from elaunch.system.status_page import STACKS_SIGNAL, StatusPage
from elaunch.worker import boot, probe, rank_plugin
from elaunch.worker.link import AgentLink, this_rank
from elaunch.worker.program import messages
from elaunch.worker.program.messages import PROGRAM_VARIABLE, SITE_ALONE, SITE_FOLDER, placement_of
from elaunch.worker.program.page import ProgramPage

_MOST_HELD = 100


@functools.cache
def attach() -> "_AttachedProcess | None":
    """None unless this Python may become a rank of a program."""
    address = os.environ.get(PROGRAM_VARIABLE)
    if not address or _is_helper():
        return None
    rank, _, path = address.partition(":")
    hello = messages.ProgramHello(
        int(rank), elaunch.__version__, sys.executable, placement_of(os.environ)
    )
    answer, _ = messages.ask(path, hello)
    return (
        _AttachedProcess(int(rank), path, answer.rank_context, answer.is_leader)
        if answer.rank_context
        else None
    )


def _is_helper() -> bool:
    """One of elaunch's own processes, or one that multiprocessing has started."""
    words, ours = sys.orig_argv[1:], processes.python_command("elaunch.")[1:]
    is_ours = " ".join(words).startswith(" ".join(ours))
    return is_ours or any(word.startswith("from multiprocessing.") for word in words)


def link_for_api() -> AgentLink:
    """It attaches now if a program's own PYTHONPATH kept this Python from doing so as it began."""
    process = attach()
    return process.link if process and process.claim(firm=True) else this_rank()


class _ClaimingPage(ProgramPage):
    def __init__(self, process: "_AttachedProcess") -> None:
        super().__init__()
        self._process = process

    def count_optimizer_step(self) -> None:
        self._process.claim(firm=False)
        super().count_optimizer_step()

    def set_stepping(self) -> None:
        self._process.claim(firm=False)
        super().set_stepping()

    def count_poll(self, waiting: bool) -> None:
        self._process.yield_if_replaced()
        super().count_poll(waiting)


class _ClaimingLink(AgentLink):
    claim: Callable[[], object]

    @contextlib.contextmanager
    def rendezvous(self, address: str, own_timeout: float) -> Iterator[None]:
        self.claim()
        with super().rendezvous(address, own_timeout):
            yield


class _LateChannel(Channel[StepOrder]):
    """It holds messages until it is opened, and repeats the orders that earlier Pythons read.

    The page counts all of the attempt's orders, and a loop waits until it has read that many.
    """

    def __init__(self) -> None:
        self.is_open = False
        self._held: collections.deque[object] = collections.deque(maxlen=_MOST_HELD)
        self._orders: list[StepOrder] = []
        self._received = 0

    def open(self, descriptor: int, earlier: list[StepOrder]) -> None:
        super().__init__(socket.socket(fileno=descriptor), StepOrder)
        self._orders, self.is_open = list(earlier), True
        while self._held:
            self.send(self._held.popleft())

    def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        if self.is_open:
            super().send(message, descriptors)
        else:
            self._held.append(message)

    def receive(self) -> StepOrder:
        if self._received == len(self._orders):
            self._orders.append(super().receive())
        self._received += 1
        return self._orders[self._received - 1]

    def all_orders(self) -> list[StepOrder]:
        return [*self._orders, *self.available()] if self.is_open else []


class _AttachedProcess:
    def __init__(self, rank: int, path: str, rank_context: RankContext, is_leader: bool) -> None:
        self._rank, self._path, self._pid, self._is_leader = rank, path, os.getpid(), is_leader
        self._page, self._channel = _ClaimingPage(self), _LateChannel()
        self.link = _ClaimingLink(self._page, rank_context, self._channel)
        self.link.claim = functools.partial(self.claim, firm=True)
        self._claiming = threading.RLock()
        self._claimed: set[bool] = set()  # by `firm`; each kind is tried once
        self._exit: tuple[int, FrameType, int] | None = None  # code, main frame, its instruction
        self._has_ended = self._has_failed = False
        # The first exit handler to be registered is the last to run.
        atexit.register(self._finish)
        # Python calls this one before it waits for the script's threads, or runs any exit handler.
        vars(threading)["_register_atexit"](self._end)
        self._show_error, sys.excepthook = sys.excepthook, self._on_error
        self._note_exits()
        self._probe_thread = probe.install(self.link)
        if plugin := rank_plugin.load():
            plugin.attach(self.link)

    # Being the rank

    def claim(self, firm: bool) -> bool:
        """Whether this process is the rank."""
        if firm not in self._claimed and os.getpid() == self._pid:
            with self._claiming:
                if firm not in self._claimed:
                    self._claimed |= {firm, False}
                    self._ask_for_rank(firm)
        return self._channel.is_open

    def _ask_for_rank(self, firm: bool) -> None:
        self.yield_if_replaced()
        claim = messages.RankClaim(self._rank, firm, placement_of(os.environ))
        answer, descriptors = messages.ask(self._path, claim, descriptors=2)
        if answer.is_ending:
            os.write(2, b"elaunch: this training is not started, since the attempt is ending\n")
            os._exit(1)
        if not answer.rank_context:
            return
        page, channel = descriptors
        vars(self.link)["rank_context"] = answer.rank_context
        self._page.move_to(page)
        self._channel.open(channel, answer.orders)
        faulthandler.register(STACKS_SIGNAL, page, all_threads=True)
        if firm:
            _restore_environment()

    def yield_if_replaced(self) -> None:
        with self._claiming:
            if self._channel.is_open and self._page.holder != self._pid:
                self._channel.is_open = False
                self._page.move_to(-1)

    # Ending

    def _note_exits(self) -> None:
        """Python shows a SystemExit to no hook, so the last call of `sys.exit` has to tell."""
        original = sys.exit

        @functools.wraps(original)
        def noting(status: Any = None, /) -> Any:
            if threading.current_thread() is threading.main_thread():
                frame = sys._getframe()
                while frame.f_back:
                    frame = frame.f_back
                code = status % 256 if isinstance(status, int) else int(status is not None)
                self._exit = code, frame, frame.f_lasti
            original(status)

        sys.exit = noting

    def _exit_code(self) -> int:
        """If the outermost frame has moved on since the call, the script caught the exit."""
        code, frame, instruction = self._exit or (0, None, 0)
        return code if frame and frame.f_lasti == instruction else 0

    def _on_error(
        self, kind: type[BaseException], error: BaseException, frames: TracebackType | None
    ) -> None:
        if not (self._speaks_for_rank and boot.is_shown_by_launcher(error)):
            self._show_error(kind, error, frames)
        if error is _uncaught_error():  # now, since an executor's threads may hold up `_end`
            self._report_end(error, 1)

    @property
    def _speaks_for_rank(self) -> bool:
        """Otherwise the program may go on after a failure, and its own exit code decides."""
        is_ours = os.getpid() == self._pid and self._channel.is_open
        return is_ours and (self._is_leader or self._page.status().uses_api)

    def _end(self) -> None:
        if os.getpid() != self._pid:
            return
        error = _uncaught_error()  # even if the script has its own excepthook
        code = 1 if error else self._exit_code()
        self._report_end(error, code)
        if code:
            boot.leave_if_exit_would_wait(code)
        else:
            atexit.register(self._page.set_returned)  # it runs once the script's threads have ended

    def _report_end(self, error: BaseException | None, code: int) -> None:
        if self._has_ended or os.getpid() != self._pid:
            return
        if isinstance(error, KeyboardInterrupt):
            error, code = None, 128 + signal.SIGINT
        self._has_ended, self._has_failed = True, bool(code)
        link = self.link if self._speaks_for_rank else AgentLink(StatusPage())
        raised = link.report(error) if error else None
        if code and not raised:
            link.send(ExitCalled(time.time(), code))
        if not code:
            boot.warn_if_in_loop(self.link, str(self._rank))
        if self._page.status().stage is Stage.PAUSED:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a wrapper may pass on the one it gets
        goodbye = messages.ProgramExit(self._rank, code, raised, self._channel.all_orders())
        messages.ask(self._path, goodbye)

    def _finish(self) -> None:
        self._probe_thread.stop()
        if self._is_leader and os.getpid() == self._pid and not self._has_failed:
            self._page.set_done()


def _uncaught_error() -> BaseException | None:
    """pytest and C extensions set `sys.last_value` too, for errors that the script survives."""
    error: BaseException | None = getattr(sys, "last_value", None)
    if error is None or sys.flags.inspect:
        return None
    if error.__traceback__ is None:  # the script itself could not be compiled
        return error if isinstance(error, SyntaxError) else None
    return None if error.__traceback__.tb_frame.f_back else error


def _restore_environment() -> None:
    """The rank's own children get the environment that they would under torchrun."""
    os.environ.pop(PROGRAM_VARIABLE, None)
    folders = os.environ.pop("PYTHONPATH", "").split(os.pathsep)
    others = ["" if each == SITE_ALONE else each for each in folders if each != SITE_FOLDER]
    if path := os.pathsep.join(others):
        os.environ["PYTHONPATH"] = path
