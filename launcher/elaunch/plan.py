"""A launch with every setting resolved, as it is handed to the supervisor, agents and ranks."""

from typing import Literal

from msgspec import Struct

JOB_VARIABLE = "ELAUNCH_JOB"
RECIPE_VARIABLE = "ELAUNCH_RECIPE"


class Timeouts(Struct, frozen=True):
    """In seconds."""

    rendezvous: float
    first_step: float
    step: float
    checkpoint: float
    shutdown: float
    collective: float


class Checkpoints(Struct, frozen=True):
    url: str
    every_steps: int | None
    every_seconds: float | None  # with neither, the cadence follows the cost
    keep: int
    keep_every: int | None
    keep_best: str | None
    best_is: Literal["min", "max"]
    max_outage: float
    start_from: str | None


class Restarts(Struct, frozen=True):
    max: int | None  # None: it depends on whether the script resumes itself
    reset_after: float


class Run(Struct, frozen=True):
    """What every rank is told about its run."""

    id: str
    dir: str
    generation: int
    experiment: dict[str, str] | None
    timeouts: Timeouts
    checkpoints: Checkpoints


class Seat(Struct, frozen=True):
    """The value of ELAUNCH_JOB: a rank's run, and its lines to its agent."""

    run: Run
    attempt: int
    page: int = -1  # file descriptors
    channel: int = -1


class Plan(Struct, frozen=True, tag=True):
    run: Run
    restarts: Restarts
    workers_per_node: int
    first_attempt: int
    node_dir: str  # private to this launcher: its sockets, and Ray's files

    @property
    def forks_socket(self) -> str:
        return f"{self.node_dir}/forks"

    @property
    def console_socket(self) -> str:
        return f"{self.node_dir}/console"
