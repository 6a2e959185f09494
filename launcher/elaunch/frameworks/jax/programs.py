"""Keeps the order in which a rank calls the programs that communicate among all processes.

Every rank must call these in the same order. Other programs are left out, because a rank may call
them alone, even on a global array.
"""

import collections
import itertools
import re
from types import CodeType, FrameType
from typing import Any

from elaunch.frameworks import call_history
from elaunch.frameworks.call_history import PastCall, Site
from elaunch.frameworks.interface import fingerprint
from elaunch.frameworks.unusual_calls import UnusualCalls
from elaunch.protocol.diagnostics import Expectation, ProgramCall
from elaunch.protocol.text import encodable

_COLLECTIVE = re.compile(
    r" = (.*?) (all-reduce|all-gather|all-to-all|reduce-scatter|ragged-all-to-all"
    r"|collective-permute|collective-broadcast)(?:-start)?\((.*)"
)
_SHAPE = re.compile(r"\w+\[[\d,]*\]")
_KEPT, _REPORTED = 256, 32  # Python runs at most a few dozen calls ahead of the devices.
_BARRIER = "sync_global_devices"


class ProgramLog:
    def __init__(self, unusual: UnusualCalls) -> None:
        self._unusual, self._unusual_until = unusual, 0
        # A later call shows only its function's name, and not which compiled version it ran. So
        # this has the collectives of every version, with "" for one that has none.
        self._versions: dict[str, frozenset[str]] = {}
        self._count = 0
        self._certain = True  # False once a call may have been counted wrongly
        # Each call's number, name, versions, and the code and instruction that called it.
        self._calls: collections.deque[tuple[int, str, frozenset[str], CodeType | None, int]]
        self._calls = collections.deque(maxlen=_KEPT)

    def add_version(self, name: str, executable: Any, process_count: int, devices: Any) -> None:
        """Call this before a compiled program first runs."""
        everywhere = len({device.process_index for device in devices}) == process_count
        found = _collectives_of(executable) if everywhere else ""
        self._versions[name] = self._versions.get(name, frozenset()) | {found}
        if found and all(device.platform == "cpu" for device in devices):
            self._unusual.begin(encodable(name), found)
            self._unusual_until = self._count + 1  # The call returns before the program has run.

    def record(self, name: str, caller: FrameType | None) -> None:
        versions = self._versions.get(name)
        if versions is None or ("" in versions and len(versions) > 1):
            self._certain = False
        if versions and any(versions):
            self._count += 1
            if self._count > self._unusual_until:
                self._unusual.end()
            code, instruction = (caller.f_code, caller.f_lasti) if caller else (None, 0)
            self._calls.append((self._count, name, versions, code, instruction))

    def recent(
        self, calling: str, top: FrameType | None, guessed: bool = False
    ) -> tuple[ProgramCall, ...]:
        """Return the latest calls. `calling` names one that has not returned, if there is one."""
        calls: list[tuple[int, str, frozenset[str], Site]] = [
            (number, name, versions, (call_history.place_of(code, instruction),) if code else ())
            for number, name, versions, code, instruction in self._calls.copy()
        ]
        if any(versions := self._versions.get(calling, frozenset())):
            calls.append((self._count + 1, calling, versions, ()))
        first_numbers = {(name, versions): n for n, name, versions, _ in reversed(calls)}
        found = []
        for number, name, versions, _ in calls[-_REPORTED:]:
            is_new = first_numbers[name, versions] == number
            expectation = Expectation.NEW_OPERATION if is_new else Expectation.ON_TIME
            if number == calls[-1][0] and is_new and (site := _site_of_barrier(top)):
                past = [PastCall(n, called, at, n) for n, called, _, at in calls[-2:-1]]
                barrier = PastCall(number, name, site, number, is_barrier=True)
                name, expectation = _BARRIER, call_history.fit_of([*past, barrier]).expectation
            certain = self._certain and not (guessed and number > self._count)
            text = _describe(versions)
            found.append(ProgramCall(number, encodable(name), text, expectation, certain))
        return tuple(found)


def _collectives_of(executable: Any) -> str:
    """Describe the compiled program's collectives. Most are added by XLA's partitioner."""
    found = [
        (match[2], _SHAPE.findall(match[1]))
        for module in executable.hlo_modules()
        for line in module.to_string().splitlines()
        if ("all-" in line or "-scatter" in line or "collective-" in line)
        and (match := _COLLECTIVE.search(line))
    ]
    if not found:
        return ""
    kind, shapes = found[0]
    first = f"{kind} of {' '.join(shapes[:2])}"
    whole = len(found) == 1 and len(shapes) <= 2
    return first if whole else f"{first} and more, {fingerprint(repr(found).encode())}"


def _describe(versions: frozenset[str]) -> str:
    if len(versions) == 1:
        return min(versions)
    return f"{len(versions)} compiled versions, {fingerprint(repr(sorted(versions)).encode())}"


def _site_of_barrier(top: FrameType | None) -> Site:
    frames = []
    while top:
        frames.append(top)
        top = top.f_back
    callers = itertools.dropwhile(lambda frame: frame.f_code.co_name != _BARRIER, frames)
    return tuple((frame.f_code.co_filename, frame.f_lineno) for frame in callers)[::-1]
