"""What is known about one attempt."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from elaunch.policy.diagnosis.diagnosis import Diagnosis
from elaunch.policy.diagnosis.rank_differences import RankDifferences
from elaunch.policy.step_agreement import StepAgreement
from elaunch.protocol import events
from elaunch.protocol.diagnostics import LogMatch
from elaunch.protocol.entries import AttemptTimes, RankGroup
from elaunch.protocol.events import MetricsReport, RankStatus, Stage
from elaunch.protocol.text import format_ranks

_CUT_SHORT = (Stage.LOOP, Stage.PAUSED)


@dataclass
class Attempt:
    number: int
    hosts: dict[int, str]  # by node, in the order of their ranks
    workers_per_node: int
    started: float

    # These three are on the attempt's own clock, which stands while an agent is not heard from.
    moved: float  # when any rank last finished a step, or changed its stage or phase
    active: float  # when any rank last did that or showed any other sign of progress
    first_arrival: float | None = None
    blind: float = 0.0  # how long that clock has stood

    observed: dict[int, events.Heartbeat] = field(default_factory=dict)  # by node
    surveys: dict[int, events.NodeDiagnostics] = field(default_factory=dict)
    lost: dict[int, str] = field(default_factory=dict)  # why
    raised: dict[int, events.ExceptionReport] = field(default_factory=dict)  # by rank
    leaving: dict[int, tuple[events.ExitCalled, float]] = field(
        default_factory=dict
    )  # and since when
    exits: dict[int, events.WorkerExited] = field(default_factory=dict)
    addresses: dict[int, str] = field(default_factory=dict)  # tried at the rendezvous
    drew: dict[tuple[int, int], events.BatchRows] = field(default_factory=dict)  # by rank and set
    poisoned: events.NonFiniteState | None = None
    measured: MetricsReport = MetricsReport(0, None, {})  # noqa: RUF009 (it is frozen)
    differences: RankDifferences = field(init=False)

    is_first: bool = False  # of its launch
    shares_store: bool = True  # all of its nodes have the same checkpoint.url
    first_step: int = 0
    attempt_times: AttemptTimes | None = None
    stepping_since: float | None = None
    save_answered: float | None = None  # the due time for which it was last asked to save
    agreement: StepAgreement = field(init=False)

    suspected_since: float | None = None  # when the standstill that was warned of began
    signalled: bool = False
    kill_at: float | None = None
    overstayed: bool = False  # it was killed because that time came
    stall: Diagnosis | None = None  # for which it was killed
    leak: Diagnosis | None = None  # for which it was asked to pause
    resize: str | None = None  # why it is ended for a larger one
    going: dict[int, str] = field(default_factory=dict)  # why, by node
    uncleared: set[int] | None = None  # the nodes yet to confirm the kill; None before it
    ending_since: float = 0.0

    def __post_init__(self) -> None:
        self.differences = RankDifferences(self.world_size)
        self.agreement = StepAgreement(self.number, frozenset(self.hosts))
        self.nodes = tuple(self.hosts)
        self._exited_at: dict[RankStatus, list[int]] = {}
        self._left_on = dict.fromkeys(self.hosts, self.workers_per_node)  # ranks, by node
        self._places = {node: place for place, node in enumerate(self.nodes)}

    @property
    def world_size(self) -> int:
        return len(self.hosts) * self.workers_per_node

    @property
    def is_ending(self) -> bool:
        """Its nodes have been told to kill their ranks."""
        return self.uncleared is not None

    @property
    def is_over(self) -> bool:
        """Each of its nodes has confirmed that its ranks are dead, or is lost."""
        return self.uncleared == set()

    def clock(self, now: float) -> float:
        return now - self.blind

    def node_of(self, rank: int) -> int:
        return self.nodes[rank // self.workers_per_node]

    def ranks_of(self, node: int) -> list[int]:
        first = self._places[node] * self.workers_per_node
        return list(range(first, first + self.workers_per_node))

    def who(self, ranks: list[int]) -> str:
        """`rank 3 on gpu-07`."""
        return f"{format_ranks(ranks)} on {self.where(map(self.node_of, ranks))}"

    def where(self, nodes: Iterable[int]) -> str:
        hosts = sorted({self.hosts[node] for node in nodes})
        return ", ".join(hosts) if len(hosts) <= 3 else f"{len(hosts)} hosts"

    def note_exit(self, exited: events.WorkerExited) -> None:
        if exited.rank not in self.exits:
            self.exits[exited.rank] = exited
            self._exited_at.setdefault(exited.status, []).append(exited.rank)
            self._left_on[exited.node] -= 1

    def has_finished(self, node: int) -> bool:
        """Whether the script has come to a good end on each of the node's ranks."""
        exits = [self.exits.get(rank) for rank in self.ranks_of(node)]
        return all(it and it.code == 0 and it.status.stage not in _CUT_SHORT for it in exits)

    def live(self) -> Iterator[tuple[RankStatus, list[int]]]:
        """The ranks that have not exited, grouped by their last known position."""
        for node, report in self.observed.items():
            left = self._left_on[node]
            for position, ranks in report.groups if left else ():
                if left < self.workers_per_node:
                    ranks = [rank for rank in ranks if rank not in self.exits]
                if ranks:
                    yield position, ranks

    def positions(self) -> Iterator[tuple[RankStatus, list[int]]]:
        yield from self.live()
        yield from self._exited_at.items()

    def live_by_rank(self) -> dict[int, RankStatus]:
        return {rank: position for position, ranks in self.live() for rank in ranks}

    def log_matches(self, passed_too: bool = False) -> list[LogMatch]:
        """The earliest first."""
        reported = [
            log_match for report in self.observed.values() for log_match in report.log_matches
        ]
        live = [log_match for log_match in reported if log_match.rank not in self.exits]
        last_words = [
            log_match for exited in self.exits.values() for log_match in exited.log_matches
        ]
        wanted = [
            log_match for log_match in live + last_words if passed_too or not log_match.passed
        ]
        return sorted(wanted, key=lambda log_match: log_match.time)

    def step(self) -> int:
        """The steps that every rank has finished."""
        return max(self.first_step, min((at.step for at, _ in self.positions()), default=0))

    def running_step(self, culprits: list[int]) -> int | None:
        """The step that the culprits were running, or else the lowest that any rank was."""
        wanted = set(culprits)
        running = [(at.step, ranks) for at, ranks in self.positions() if step_of(at) is not None]
        theirs = [step for step, ranks in running if not wanted.isdisjoint(ranks)]
        return min(theirs or [step for step, _ in running], default=None)

    def quitters(self) -> list[int]:
        """The ranks whose script has ended as if all were well."""
        ended = {rank for at, ranks in self.positions() if at.returned for rank in ranks}
        ended |= {rank for rank, exited in self.exits.items() if exited.code == 0}
        return sorted(ended - self.paused())

    def paused(self) -> set[int]:
        return {
            rank for at, ranks in self.positions() if at.stage is Stage.PAUSED for rank in ranks
        }

    def groups(self) -> list[RankGroup]:
        merged: dict[tuple[int, str], list[int]] = {}
        for position, ranks in self.positions():
            merged.setdefault((position.step, position.phase_name()), []).extend(ranks)
        return [RankGroup(sorted(ranks), step, phase) for (step, phase), ranks in merged.items()]


def step_of(position: RankStatus) -> int | None:
    """The step that a rank was running, if it was running one."""
    return position.step if position.stage in (Stage.LOOP, Stage.LEFT_LOOP) else None


def gives_signals(position: RankStatus) -> bool:
    """Whether standing still says anything about this rank."""
    return position.stage >= Stage.RENDEZVOUS or position.active
