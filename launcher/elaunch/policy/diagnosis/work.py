"""Tells from inspections whether the ranks of a stall are working, idle or at a debugger's prompt.

Only ranks that do not wait in a collective are judged, because a rank that waits for NCCL spins.
"""

import enum
import math
import re

from elaunch.protocol import stacks
from elaunch.protocol.diagnostics import Frame, RankInspection, Usage
from elaunch.protocol.text import format_size

_CLOCK_ERROR = 0.05  # The kernel reports CPU time in ticks.
_IDLE_CPU, _WORKING_CPU = 0.002, 0.02  # shares of a core
_WORKING_IO, _BULK_IO = 64, 64 << 10  # bytes a second; a retry loop's log lines are less
# The files and functions in which pdb and its relatives, debugpy and Python's consoles wait.
_PROMPT_FILES = re.compile(r"/(pdb|pdbpp|code|pydevd)\.py$|/(IPython|pudb|debugpy)/")
_PROMPT_FUNCTIONS = ("interaction", "interact", "do_wait_suspend", "wait_for_client")


class Effort(enum.IntEnum):
    IDLE = 0
    LIGHT = 1  # too little to be work, such as polling
    COMPUTING = 2  # A busy loop looks the same.
    IO = 3
    BULK_IO = 4


def effort_of(usage: Usage) -> Effort:
    cpu, io = (usage.cpu - _CLOCK_ERROR) / usage.seconds, usage.io / usage.seconds
    if io >= _WORKING_IO:
        return Effort.BULK_IO if io >= _BULK_IO else Effort.IO
    if cpu >= _WORKING_CPU:
        return Effort.COMPUTING
    return Effort.LIGHT if io or cpu >= _IDLE_CPU else Effort.IDLE


def is_debugged(inspection: RankInspection) -> bool:
    return any(
        process.state == "stopped by a debugger"
        or any(_is_prompt(frame) for thread in process.threads for frame in thread.frames)
        for process in inspection.processes
    )


def _is_prompt(frame: Frame) -> bool:
    return frame.function.endswith(_PROMPT_FUNCTIONS) and bool(_PROMPT_FILES.search(frame.file))


class WorkTracker:
    """What an attempt's inspections have shown so far. All times are on the attempt's clock."""

    def __init__(self) -> None:
        self.last_debugged = -math.inf
        # About the latest inspection:
        self.debugged: list[int] = []  # ranks
        self.is_early = False  # It was the stall's first, so its usage includes earlier work.
        self.effort = Effort.IDLE
        self.idle_since: float | None = None  # with no CPU, no I/O and the same stacks since then
        self._busiest: tuple[int, Usage] | None = None
        self._stacks: dict[int, tuple[Frame, ...]] = {}
        self._inspected = -math.inf
        self._last = dict.fromkeys(Effort, -math.inf)

    def last(self, effort: Effort) -> float:
        """When a rank was last seen to make at least this effort."""
        return self._last[effort]

    def record(
        self, inspections: list[RankInspection], waiting: set[int], since: float, clock: float
    ) -> None:
        """`since` is the start of the stall."""
        self.debugged = sorted(each.rank for each in inspections if is_debugged(each))
        if self.debugged:
            self.last_debugged = clock
        judged = [each for each in inspections if each.rank not in waiting]
        is_first, self._inspected = self._inspected < since, clock
        self.is_early = is_first and any(each.usage for each in judged)
        used = {
            each.rank: each.usage
            for each in judged
            if each.usage and each.usage.seconds and not is_first
        }
        self._busiest = max(
            used.items(), key=lambda each: (effort_of(each[1]), each[1].cpu), default=None
        )
        self.effort = effort_of(self._busiest[1]) if self._busiest else Effort.IDLE
        self._last |= {effort: clock for effort in Effort if effort <= self.effort}

        before, self._stacks = self._stacks, {e.rank: stacks.main_frames(e) for e in judged}
        if not judged or self.debugged or not all(map(_may_be_idle, judged)):
            self.idle_since = None
        elif is_first or self.idle_since is None or self.effort or before != self._stacks:
            self.idle_since = clock

    def details(self) -> tuple[str, ...]:
        if self.debugged:
            return (f"rank {self.debugged[0]} is in a debugger, so no default deadline applies",)
        if not self._busiest or self.effort < Effort.COMPUTING:
            return ()
        rank, usage = self._busiest
        cpu, io = usage.cpu / usage.seconds, format_size(round(usage.io / usage.seconds))
        return (f"rank {rank} is busy: {cpu:.0%} of a core, and {io} of I/O a second",)


def _may_be_idle(inspection: RankInspection) -> bool:
    """A process in disk wait is doing I/O, and a rank that sleeps in JAX awaits its device."""
    frames = stacks.main_frames(inspection)
    return bool(
        inspection.usage
        and frames
        and not re.search(r"/jax/_src/|/torch/(cuda|accelerator)/", frames[0].file)
        and not any(process.state for process in inspection.processes)
    )
