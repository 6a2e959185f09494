"""What is known about one attempt."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from elaunch.entries import Incident, RankGroup
from elaunch.events import Action, Exited, Measured, Observed, Position, Raised, Stage


@dataclass
class Holding:
    """A round of agreeing on a step, while it waits for the nodes' answers."""

    actions: set[Action]
    waiting: set[int]
    step: int = 0


@dataclass
class Attempt:
    number: int
    hosts: dict[int, str]  # by node, in the order of their ranks
    workers_per_node: int
    started: float
    moved: float  # when any rank last made progress

    observed: dict[int, Observed] = field(default_factory=dict)
    raised: dict[int, Raised] = field(default_factory=dict)
    exits: dict[int, Exited] = field(default_factory=dict)
    lost: dict[int, str] = field(default_factory=dict)  # why, by node
    measured: Measured = Measured(0, None, {})  # noqa: RUF009 (it is frozen)

    first_step: int = 0
    first_arrival: float | None = None
    stepping_since: float | None = None
    save_due: float | None = None  # None while no timed save is to be asked for

    holding: Holding | None = None
    orders: list[frozenset[Action]] = field(default_factory=list)  # one for each round so far

    signalled: bool = False
    kill_at: float | None = None
    overrun: Incident | None = None  # the deadline that ended it
    uncleared: set[int] | None = None  # None until it is being ended
    ending_since: float = 0.0

    @property
    def world_size(self) -> int:
        return len(self.hosts) * self.workers_per_node

    def host_of(self, rank: int) -> str:
        return list(self.hosts.values())[rank // self.workers_per_node]

    def ranks_of(self, node: int) -> list[int]:
        first = list(self.hosts).index(node) * self.workers_per_node
        return list(range(first, first + self.workers_per_node))

    def live(self) -> Iterator[tuple[Position, list[int]]]:
        """The ranks that have not exited, grouped by their last known position."""
        for report in self.observed.values():
            for position, ranks in report.groups:
                if alive := [rank for rank in ranks if rank not in self.exits]:
                    yield position, alive

    def positions(self) -> Iterator[tuple[Position, list[int]]]:
        yield from self.live()
        yield from ((exited.position, [rank]) for rank, exited in self.exits.items())

    def step(self) -> int:
        """The steps that every rank has finished."""
        return max(self.first_step, min((at.step for at, _ in self.positions()), default=0))

    def deserters(self) -> list[int]:
        """The ranks that have left a loop which they had not finished."""
        return sorted(
            r for at, ranks in self.positions() if at.stage is Stage.LEFT_LOOP for r in ranks
        )

    def groups(self) -> list[RankGroup]:
        merged: dict[tuple[int, str], list[int]] = {}
        for position, ranks in self.positions():
            merged.setdefault((position.step, phase_of(position)), []).extend(ranks)
        return [RankGroup(sorted(ranks), step, phase) for (step, phase), ranks in merged.items()]


def phase_of(position: Position) -> str:
    names = {
        Stage.STARTING: "starting",
        Stage.RENDEZVOUS: "rendezvous",
        Stage.JOINED: "setup" if position.uses_api else "running",
        Stage.LOOP: "step",
        Stage.AFTER_LOOP: "finishing",
        Stage.PAUSED: "stopping",
        Stage.LEFT_LOOP: "outside the loop",
    }
    return position.phase or names[position.stage]


def step_of(position: Position) -> int | None:
    """The step that a rank was running, if it was running one."""
    return position.step if position.stage in (Stage.LOOP, Stage.LEFT_LOOP) else None
