"""What the drill and its ranks exchange: the fault to inject, and the notes that ranks write."""

from pathlib import Path
from typing import Literal, TypeAlias

import msgspec
from msgspec import Struct

FaultKind: TypeAlias = Literal["kill", "freeze", "hang", "preempt", "deadlock", "spike"]
HANGS: frozenset[FaultKind] = frozenset({"hang", "deadlock"})  # Only a deadline ends these.

_NOTES = "drill.jsonl"  # in the run folder


class Fault(Struct, frozen=True):
    """A fault that fires when `rank` begins `step` in the first attempt."""

    kind: FaultKind
    rank: int
    step: int
    save_step: int  # an earlier step, whose state is saved before the fault fires
    warm: bool  # whether the next attempt's workers are forked ahead of time


class DrillPlan(Struct, frozen=True):
    """The instructions for one of the drill's runs. Ranks read them from DRILL_VARIABLE."""

    last_step: int  # the run ends when this many steps are finished
    fault: Fault | None = None


class FaultFired(Struct, frozen=True, tag="Fired"):
    time: float
    step: int


class FirstStepDone(Struct, frozen=True, tag="Stepped"):
    """Rank 0 has finished an attempt's first step."""

    time: float


class LossSeen(Struct, frozen=True, tag="Loss"):
    """The rank has committed its first loss that is not 0."""

    rank: int


class RankSummary(Struct, frozen=True, tag="Ran"):
    """What rank 0 reports when it exits."""

    step: int
    uses_api: bool
    longest_step: float  # in seconds, not counting the first step or the time spent saving
    unsaved: list[str]  # variables that seem to hold state which is not committed


Note: TypeAlias = FaultFired | FirstStepDone | LossSeen | RankSummary


def append_note(run_dir: Path, note: Note) -> None:
    with (run_dir / _NOTES).open("ab") as file:
        file.write(msgspec.json.encode(note) + b"\n")


def read_notes(run_dir: Path) -> list[Note]:
    try:
        whole_lines = (run_dir / _NOTES).read_bytes().split(b"\n")[:-1]
    except FileNotFoundError:
        return []
    return [msgspec.json.decode(line, type=Note) for line in whole_lines]
