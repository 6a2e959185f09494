"""What a drill found. These fields are also those of `--json`, so none may change."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from elaunch.drill.comparison import StateDifference
from elaunch.drill.faults import FaultKind

Verdict: TypeAlias = Literal["passed", "failed", "unproven"]


@dataclass(frozen=True)
class TrialBlame:
    kind: str
    ranks: list[int]
    summary: str


@dataclass(frozen=True)
class UndisturbedRun:
    first_step: int
    last_step: int
    seconds: float
    uses_api: bool


@dataclass(frozen=True)
class Trial:
    """The run with one fault. What did not come about is None."""

    fault: FaultKind
    rank: int | None  # None for a preemption, which hits the launcher
    step: int
    fired: bool = False
    blamed: TrialBlame | None = None
    detect_seconds: float | None = None
    recover_seconds: float | None = None
    resumed_step: int | None = None
    resumed_from: Literal["memory", "storage"] | None = None
    steps_lost: int | None = None
    matched: bool | None = None
    difference: StateDifference | None = None
    verdict: Verdict = "passed"
    reason: str = ""  # for any other verdict
    warnings: list[str] = field(default_factory=list)  # that its run gave


@dataclass
class DrillResults:
    seed: int
    verdict: Verdict = "passed"
    reason: str = ""
    advice: list[str] = field(default_factory=list)
    undisturbed: UndisturbedRun | None = None
    deterministic: bool | None = None  # tried only after a mismatch
    trials: list[Trial] = field(default_factory=list)
    folder: str | None = None  # if it is kept
