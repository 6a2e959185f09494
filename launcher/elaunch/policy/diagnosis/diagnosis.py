"""What went wrong, before the nodes' evidence is added and it becomes an incident."""

from dataclasses import dataclass

from elaunch.protocol.diagnostics import Cause
from elaunch.protocol.events import IncidentKind

UNDECIDED = "the evidence does not single out a rank"


def last_logged(rank: int, lines: list[str]) -> list[str]:
    return [f"rank {rank} last logged: {line}" for line in lines[-1:]]


@dataclass(frozen=True)
class Diagnosis:
    kind: IncidentKind
    culprits: list[int]
    step: int | None
    summary: str
    details: tuple[str, ...] = ()
    excerpt: tuple[str, ...] = ()
    evidence: tuple[str, ...] = ()  # paragraphs
    advice: tuple[str, ...] = ()
    causes: tuple[Cause, ...] = ()
    stacks: str = ""
    log: str | None = None
    signature: str = ""  # equal in two failures that are the same
    suspects: tuple[int, int] | None = None  # the steps that may be to blame, if not just `step`
    probes: tuple[int, ...] = ()
    in_step: bool = True  # False if `step` cannot be said to be at fault
    exit_code: int | None = None  # the run's, if no restart could help
