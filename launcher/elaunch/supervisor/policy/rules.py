"""The settings that the policy goes by."""

from dataclasses import dataclass

from elaunch.plan import Checkpoints, Diagnosis, Nodes, Restarts, Timeouts


@dataclass(frozen=True)
class Rules:
    restarts: Restarts
    timeouts: Timeouts
    checkpoints: Checkpoints
    diagnosis: Diagnosis
    workers_per_node: int
    first_attempt: int = 0
    replay: int | None = None
    nodes: Nodes = Nodes()  # noqa: RUF009 (it is frozen)
    clustered: bool = False  # nodes may come and go
    needs_store: bool = False  # it is known from the start that the ranks use checkpoint.url
