"""The settings that the policy goes by."""

from dataclasses import dataclass

from elaunch.protocol.plan import (
    CheckpointConfig,
    DiagnosisConfig,
    NodeConfig,
    RestartConfig,
    TimeoutConfig,
)


@dataclass(frozen=True)
class PolicySettings:
    restarts: RestartConfig
    timeouts: TimeoutConfig
    checkpoints: CheckpointConfig
    diagnosis: DiagnosisConfig
    workers_per_node: int
    first_attempt: int = 0
    replay: int | None = None
    nodes: NodeConfig = NodeConfig()  # noqa: RUF009 (it is frozen)
    clustered: bool = False  # nodes may come and go
    needs_store: bool = False  # it is known from the start that the ranks use checkpoint.url
