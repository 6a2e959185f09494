"""`elaunch.launch`, which runs the launcher as a child process.

The launcher takes over its process's signals and children, so it cannot run in the caller's.

Usage: api REPORT_FD WORDS...
"""

import codecs
import contextlib
import fcntl
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from elaunch.cli import process_setup
from elaunch.protocol.errors import UsageError
from elaunch.protocol.exit_codes import BAD_INPUT, INTERRUPTED, describe_exit
from elaunch.system import processes

_Path = str | os.PathLike[str]


def launch(
    script: _Path | None = None,
    args: Sequence[object] = (),
    *,
    module: str | None = None,
    recipe: str | None = None,
    settings: Mapping[str, Any] | None = None,
    config_dir: _Path | None = None,
    env: Mapping[str, str] | None = None,
    cwd: _Path | None = None,
) -> dict[str, Any]:
    """Run a script, a module or a recipe to its end, and return what `elaunch status --json` shows.

    `settings` may be nested or have dotted keys, and `env` adds to the environment. A run that
    fails returns too: look at `state`. Raises UsageError if it cannot start. KeyboardInterrupt
    stops the run as Ctrl-C does, and is raised again once that is done. A node that is not the
    head returns only `state`, `exit_code`, `reason` and `run_dir`.
    """
    if isinstance(args, str | bytes):
        raise UsageError(f"args takes a list of arguments, such as {args.split()!r}")
    if script is not None and module is not None:
        raise UsageError("give a script or a module, not both")
    if cwd is not None and not os.path.isdir(cwd):
        raise UsageError(f"cwd: there is no folder {cwd}")
    words = [f"{key}={_override_value(value)}" for key, value in _dotted_items(settings or {}, "")]
    words += [f"+recipe={recipe}"] if recipe else []
    words += ["--config-dir", os.fspath(config_dir)] if config_dir else []
    words += ["-m"] if module else []
    if program := module or script:
        words += ["--", os.fspath(program), *map(str, args)]
    with _report_file() as report:
        command = [*processes.python_command(__name__), str(report.fileno()), *words]
        code = _run(command, report.fileno(), os.environ | dict(env or {}), cwd)
        report.seek(0)
        told = json.loads(report.read() or "{}")
    if "error" in told:
        raise UsageError(told["error"])
    if "run_dir" not in told:
        raise RuntimeError(f"the launcher {describe_exit(code)} before it began")
    if "state" in told:  # only the head has a journal
        return dict(told)

    from elaunch.journal import status

    found = status.as_json(status.read(Path(told["run_dir"])))
    final: dict[str, Any] = json.loads(json.dumps(found))
    return final | {"run_dir": told["run_dir"]}


def _report_file() -> IO[bytes]:
    """Return a file whose descriptor is not that of a standard stream that the caller closed."""
    with tempfile.TemporaryFile() as file:
        return open(fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, 3), "rb")


def _dotted_items(settings: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _dotted_items(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _override_value(value: Any) -> str:
    if isinstance(value, Sequence) and not isinstance(value, str):
        items = (json.dumps(each, ensure_ascii=False, default=str) for each in value)
        return f"[{','.join(items)}]"
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)


def _run(command: list[str], report: int, env: Mapping[str, str], cwd: _Path | None) -> int:
    # A notebook or a test may have replaced sys.stdout and sys.stderr with its own objects.
    streams = [(sys.stdout, sys.__stdout__), (sys.stderr, sys.__stderr__)]
    stdout, stderr = (None if now is first else subprocess.PIPE for now, first in streams)
    options: dict[str, Any] = {"pass_fds": [report], "start_new_session": True}
    with subprocess.Popen(command, stdout=stdout, stderr=stderr, env=env, cwd=cwd, **options) as it:
        pipes = [(it.stdout, sys.stdout), (it.stderr, sys.stderr)]
        pumps = [threading.Thread(target=_pump, args=pair) for pair in pipes if pair[0]]
        for pump in pumps:
            pump.start()
        interrupted = False
        while it.returncode is None:
            try:
                it.wait()
            except KeyboardInterrupt:
                interrupted = True
                it.send_signal(signal.SIGINT)
            except BaseException:  # such as a test's time limit
                it.terminate()
                raise
        for pump in pumps:
            pump.join()
    if interrupted:
        raise KeyboardInterrupt
    return it.returncode


def _pump(pipe: IO[bytes], stream: IO[str] | None) -> None:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    while data := os.read(pipe.fileno(), 1 << 16):
        # Keep reading if the stream is closed, or the launcher would block forever.
        with contextlib.suppress(OSError, ValueError):
            if stream:
                stream.write(decoder.decode(data))
                stream.flush()


def main() -> int:
    import msgspec

    from elaunch.cli import run
    from elaunch.cli.command_line import parse

    process_setup.repair_streams()
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    processes.die_with_parent(signal.SIGTERM)

    def tell(**news: object) -> None:
        os.ftruncate(descriptor, 0)
        os.pwrite(descriptor, json.dumps(news).encode(), 0)

    try:
        request = run.request_of(parse(sys.argv[2:]))
        tell(run_dir=os.path.abspath(request.run.dir))
        outcome = run.launch_with_console(request)
        if not outcome.has_journal:
            tell(run_dir=os.path.abspath(request.run.dir), **msgspec.structs.asdict(outcome.ended))
        return outcome.ended.exit_code
    except UsageError as error:
        tell(error=str(error))
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED


if __name__ == "__main__":
    sys.exit(main())
