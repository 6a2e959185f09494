"""Continuing the helpers that a signal has stopped. No deadline covers those that keep deadlines.

Ranks, agents and scribes are not among them: the policy rules on those.
"""

import contextlib
import os
import signal
import time

from elaunch import processes
from elaunch.entries import Notice
from elaunch.text import format_duration

# Looks are counted, and not seconds, so that a pause of the launcher too is held against nobody.
_LOOK_INTERVAL, _LOOKS_BORNE = 2.0, 5


class StoppedHelpers:
    def __init__(self) -> None:
        self._looks: dict[int, int] = {}  # in a row at which it was stopped, by pid
        self._due = 0.0

    def continue_overdue(self, leaders: dict[int, str]) -> list[Notice]:
        """Of these processes, by pid and name, and of the children that share their sessions."""
        if time.monotonic() < self._due:
            return []
        self._due = time.monotonic() + _LOOK_INTERVAL
        names = leaders | {
            pid: f"a helper of {name}"
            for leader, name in leaders.items()
            for pid in processes.children_of(leader)
            if _session_of(pid) == leader
        }
        stopped = [pid for pid in names if processes.state_of(pid) == "T"]
        self._looks = {pid: self._looks.get(pid, 0) + 1 for pid in stopped}
        notices, long = [], format_duration(_LOOKS_BORNE * _LOOK_INTERVAL)
        for pid in [pid for pid in stopped if self._looks[pid] > _LOOKS_BORNE]:
            del self._looks[pid]
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)
            text = f"{names[pid]} (pid {pid}) stayed stopped by a signal for {long}; it now goes on"
            notices.append(Notice(text, warning=True))
        return notices


def _session_of(pid: int) -> int | None:
    try:
        return os.getsid(pid)
    except ProcessLookupError:
        return None
