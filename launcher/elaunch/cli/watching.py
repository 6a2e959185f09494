"""Redraws a run's status until the run ends, for `--watch`."""

import os
import shutil
import sys
import time
from collections.abc import Callable

from elaunch.journal.status import Status
from elaunch.report.source import RunSource, StoreUnreachable
from elaunch.system import run_folder

# Switch to the alternate screen, hide the cursor, and turn off line wrapping.
_ENTER, _LEAVE = "\x1b[?1049h\x1b[?25l\x1b[?7l", "\x1b[?7h\x1b[?25h\x1b[?1049l"
_HOME, _CLEAR_LINE, _CLEAR_BELOW = "\x1b[H", "\x1b[K", "\x1b[J"
_INTERVAL, _MIRROR_INTERVAL = 1.0, 5.0
_LONGEST_OUTAGE = 600.0


def watch(run: RunSource, render: Callable[[Status], str], in_place: bool) -> None:
    """A terminal is redrawn `in_place`. Otherwise each change is printed after the one before."""
    in_place = in_place and sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
    found, shown, reached = run.status(), None, time.time()
    try:
        print(_ENTER if in_place else "", end="")
        # A new launcher holds the folder for a while before it writes to the journal.
        while found.is_alive or run_folder.is_locked(run.folder):
            if in_place:
                _draw(render(found))
            elif found.updated != shown:
                print(render(found), flush=True)
            shown = found.updated
            time.sleep(_MIRROR_INTERVAL if run.is_mirror else _INTERVAL)
            try:
                found, reached = run.status(), time.time()
            except StoreUnreachable:  # keep watching through a short outage
                if time.time() - reached > _LONGEST_OUTAGE:
                    raise
    finally:
        print(_LEAVE if in_place else "", end="", flush=True)
    print(render(found))


def _draw(text: str) -> None:
    lines, room = text.splitlines(), shutil.get_terminal_size().lines
    if len(lines) > room:
        lines[room - 1 :] = ["…"]
    screen = "\n".join(f"{_CLEAR_LINE}{line}" for line in lines)
    print(f"{_HOME}{screen}{_CLEAR_BELOW}", end="", flush=True)
