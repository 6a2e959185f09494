"""A rank's entry point: run the script as `python` would, and report how it ends.

Usage: boot SCRIPT ARGS... or boot -m MODULE ARGS...
"""

import atexit
import builtins
import contextlib
import importlib.machinery
import os
import runpy
import signal
import sys
import time
import types
from pathlib import Path
from typing import NoReturn

from elaunch.checkpoint.errors import NonFinite
from elaunch.events import Leaving, Stage
from elaunch.worker import probe
from elaunch.worker.link import Link, this_rank


def main() -> None:
    link, rank, rank_pid = this_rank(), os.environ["RANK"], os.getpid()
    lookout = probe.install(link)
    succeeded = False

    @atexit.register  # the first to be registered is the last to run
    def note_success() -> None:
        lookout.stop()
        if succeeded and os.getpid() == rank_pid:
            link.page.set_done()

    try:
        if sys.argv[1] == "-m":
            _run_module(sys.argv[2], sys.argv[3:])
        else:
            _run_script(sys.argv[1], sys.argv[2:])
    except KeyboardInterrupt:
        _exit_with(link, 128 + signal.SIGINT, rank_pid)
    except SystemExit as request:
        if request.code not in (None, 0):
            if not isinstance(request.code, int):
                print(request.code, file=sys.stderr)
            _exit_with(link, request.code if isinstance(request.code, int) else 1, rank_pid)
    except BaseException as error:
        if os.getpid() != rank_pid:
            raise  # in a child that the script forked
        _fail(link, error)
    succeeded = True
    if os.getpid() != rank_pid:
        return
    atexit.register(link.page.set_returned)  # it runs once the script's threads have ended
    if link.page.position().stage in (Stage.LOOP, Stage.LEFT_LOOP):
        link.page.set_stage(Stage.LEFT_LOOP)
        link.say(
            f"rank {rank} ended without finishing its job.steps loop, so its last steps were not "
            "stored; end a run early with job.stop() or break",
            warning=True,
        )


def _run_script(path: str, arguments: list[str]) -> None:
    file = os.path.abspath(path)
    sys.argv[:] = [path, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    # Not runpy, which takes `__main__` away again before atexit handlers and threads are done.
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    loader = importlib.machinery.SourceFileLoader("__main__", file)
    vars(module).update(__file__=file, __loader__=loader, __builtins__=builtins, __cached__=None)
    exec(compile(Path(file).read_bytes(), file, "exec"), vars(module))


def _run_module(name: str, arguments: list[str]) -> None:
    sys.argv[:] = [name, *arguments]
    sys.path.insert(0, os.getcwd())
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def _fail(link: Link, error: BaseException) -> NoReturn:
    frames = error.__traceback__
    while frames and id(frames.tb_frame.f_globals) in (id(globals()), id(vars(runpy))):
        frames = frames.tb_next
    error.__traceback__ = frames
    raised = link.report(error)
    # Otherwise the launcher shows the message, once.
    if raised.exit_code is None and not isinstance(error, NonFinite):
        sys.excepthook(type(error), error, frames)
    _leave(raised.exit_code or 1)


def _exit_with(link: Link, code: int, rank_pid: int) -> NoReturn:
    if os.getpid() == rank_pid and code % 256:
        link.send(Leaving(time.time(), code % 256))  # a thread may yet keep the process alive
    _leave(code)


def _leave(code: int) -> NoReturn:
    jax = sys.modules.get("jax")
    if jax and jax.distributed.is_initialized():
        # At exit JAX waits for all ranks, and the others are waiting for this one in a collective.
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(code)
    sys.exit(code)


if __name__ == "__main__":
    main()
