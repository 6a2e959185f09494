"""The settings that the policy goes by."""

from dataclasses import dataclass

from elaunch.plan import Checkpoints, Diagnosis, Restarts, Timeouts


@dataclass(frozen=True)
class Rules:
    restarts: Restarts
    timeouts: Timeouts
    checkpoints: Checkpoints
    diagnosis: Diagnosis
    workers_per_node: int
    first_attempt: int = 0
    min_nodes: int = 1
    max_nodes: int = 1
    replay: int | None = None
