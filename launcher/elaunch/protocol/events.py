"""What ranks, agents and launchers report. What the supervisor asks of agents is in `commands`."""

import enum
import signal
from typing import Literal, TypeAlias

from msgspec import Struct

from elaunch.protocol.diagnostics import Collective, LogMatch, MemoryGrowth, RankInspection
from elaunch.protocol.entries import AttemptTimes
from elaunch.protocol.plan import NodeIdentity

IncidentKind: TypeAlias = Literal[
    "crash",
    "oom",
    "device",
    "hang",
    "desync",
    "rendezvous",
    "silent-exit",
    "non-finite",
    "leak",
    "storage",
    "node-lost",
    "resize",
    "preempted",
]
Stream: TypeAlias = Literal[1, 2]


class Message(Struct, frozen=True, tag=True):
    pass


class Stage(enum.IntEnum):
    """How far a rank has come."""

    STARTING = 0
    RENDEZVOUS = 1
    JOINED = 2
    LOOP = 3
    AFTER_LOOP = 4
    PAUSED = 5
    LEFT_LOOP = 6  # by an exception or at the end of its data; it may come back for more steps


class Action(enum.StrEnum):
    """What all ranks do at an agreed step. All but CHECK store a checkpoint."""

    CHECK = "check"  # that the state is finite
    SAVE = "save"
    FINISH = "finish"
    PAUSE = "pause"  # then exit, to be resumed by a later attempt or launch


def covers(actions: frozenset[Action], wanted: Action) -> bool:
    stores = bool(actions - {Action.CHECK})
    return wanted in actions or (stores and wanted in (Action.SAVE, Action.CHECK))


# The phases that all ranks go through together, so that none leaves before all have entered.
SAVING, RESTORING = "checkpoint", "restore"


class RankStatus(Struct, frozen=True):
    """What a rank's page says, and whether the rank is stopped."""

    stage: Stage = Stage.STARTING
    step: int = 0  # finished steps
    uses_api: bool = False
    phase: str = ""
    timeout: float = 0.0  # of the phase, or the script's own for its rendezvous
    done: bool = False  # the script has succeeded and its exit handlers have run
    returned: bool = False  # the script and its threads have ended well; exit handlers may go on
    active: bool = False  # the probe has seen a forward call, a jitted call or the like
    stepping: bool = False  # by what the probe has seen, the first step is over
    compiling: bool = False
    group_timeout: float = 0.0  # the longest timeout that the script gave one of its groups
    stopped: bool = False
    lifted_timeout: float = 0.0  # the shortest default of the framework's that elaunch has lifted
    blind: bool = False  # the probe cannot tell whether the rank waits in a collective

    def phase_name(self) -> str:
        names = {
            Stage.STARTING: "running" if self.active else "starting",
            Stage.RENDEZVOUS: "rendezvous",
            Stage.JOINED: "setup" if self.uses_api else "running",
            Stage.LOOP: "step",
            Stage.AFTER_LOOP: "finishing",
            Stage.PAUSED: "stopping",
            Stage.LEFT_LOOP: "outside the loop",
        }
        return self.phase or names[self.stage]


# What a node keeps in memory: snapshots to restart from, only one being stored, or nothing.
SnapshotMode: TypeAlias = Literal["memory", "background", "off"]


# From a rank to its agent


class MetricsReport(Message, frozen=True):
    step: int
    total: int | None
    metrics: dict[str, float]
    taken_at: dict[str, int] = {}  # the steps of those that are older than `step`

    def followed_by(self, later: "MetricsReport") -> "MetricsReport":
        older = self.metrics.keys() - later.metrics.keys()
        taken_at = {name: self.taken_at.get(name, self.step) for name in older} | later.taken_at
        return MetricsReport(later.step, later.total, self.metrics | later.metrics, taken_at)


class Restored(Message, frozen=True):
    step: int
    source: str
    skipped: frozenset[int] = frozenset()
    by_framework: bool = False
    from_peers: bool = False


class Saved(Message, frozen=True):
    step: int
    seconds: float
    size: int | None  # None: the save was dropped
    place: str | None = None  # of a framework's own checkpoint


class LogMessage(Message, frozen=True):
    text: str
    warning: bool
    once: bool = False  # a warning that all ranks and attempts may give


class ActionRequest(Message, frozen=True):
    action: Action
    orders_read: int


class ExceptionReport(Message, frozen=True):
    time: float
    summary: str
    traceback: str
    kind: IncidentKind = "crash"
    exit_code: int | None = None  # the run's, if no restart could help
    in_save: bool = False


class ExitCalled(Message, frozen=True):
    """The script has called `sys.exit` with a failure's code."""

    time: float
    code: int


class NonFiniteState(Message, frozen=True):
    """The state has turned non-finite, in `step` as far as is known."""

    summary: str
    culprits: list[int]
    step: int
    suspects: tuple[int, int]  # the first and the last step in which it may have happened
    probes: tuple[int, ...] = ()  # checks after these steps would narrow that down


class RendezvousEntered(Message, frozen=True):
    address: str


class RankFacts(Message, frozen=True):
    """Things that should be the same on every rank."""

    facts: dict[str, str]


class AcceleratorStarted(Message, frozen=True):
    """The rank's framework has started on a GPU or a TPU."""

    framework: str


class BatchRows(Message, frozen=True):
    step: int
    size: int  # of the set
    rows: list[int]


class WorldSizeBounds(Message, frozen=True):
    """The script would fail with fewer or more ranks than these."""

    least: int
    most: int
    reason: str


class ProbeAnswer(Message, frozen=True):
    """The probe's, to its agent's question."""

    question: int
    waits_in: Collective | None
    last: Collective | None


RankMessage: TypeAlias = (
    MetricsReport
    | Restored
    | Saved
    | LogMessage
    | ActionRequest
    | ExceptionReport
    | ExitCalled
    | NonFiniteState
    | RendezvousEntered
    | RankFacts
    | AcceleratorStarted
    | BatchRows
    | WorldSizeBounds
    | ProbeAnswer
)


# From an agent to the supervisor


class NodeReady(Message, frozen=True):
    """The node has no ranks, and holds these ports for an attempt."""

    node: int
    host: str
    address: str
    ports: tuple[int, int]  # for torch's store and for JAX's coordinator
    member: NodeIdentity = NodeIdentity()


class HealthReport(Message, frozen=True):
    node: int
    problem: str | None


class NodeDraining(Message, frozen=True):
    """The node is about to be taken away."""

    node: int
    signal: int = signal.SIGTERM.value
    drained: bool = False  # by Ray, and with no signal


class WorkersStarted(Message, frozen=True):
    node: int
    attempt: int
    pids: dict[int, int]


class Heartbeat(Message, frozen=True):
    """The node's live ranks, grouped by position. It is also the node's heartbeat."""

    node: int
    attempt: int | None
    groups: list[tuple[RankStatus, list[int]]]
    moves: int  # grows whenever a rank finishes a step or enters or leaves a phase
    activity: int = 0  # grows with every collective, forward call and jitted call that is seen
    log_matches: tuple[LogMatch, ...] = ()
    attempt_times: AttemptTimes | None = None  # rank 0's


class StepCount(Struct, frozen=True, array_like=True):
    """A rank's count of steps at a time on a clock of its own. Only differences mean anything."""

    steps: int
    seconds: float


class MemoryReport(Message, frozen=True):
    """The memory of the node's ranks and their descendants."""

    node: int
    attempt: int
    used: int
    headroom: int  # how much more they may have
    growth: list[MemoryGrowth]  # since the first step, the largest first
    by_rank: dict[int, int] = {}  # of `used`
    work: dict[int, StepCount] = {}  # of the ranks that are past their first step


class WaitReport(Message, frozen=True):
    """The share of the time that each rank has lately spent waiting in collectives."""

    node: int
    attempt: int
    waiting: dict[int, float]


class InspectionReport(Message, frozen=True):
    node: int
    attempt: int
    round: int
    inspections: list[RankInspection]


class NodeDiagnostics(Message, frozen=True):
    """The node as the attempt ended. It comes before `WorkersStopped`, or not at all."""

    node: int
    attempt: int
    resources: list[str]
    side_lines: list[str]
    oom_kills: int = 0


class RankReport(Message, frozen=True):
    node: int
    attempt: int
    rank: int
    message: RankMessage


class HoldReport(Message, frozen=True):
    """No rank of the node will finish a step past `step` + 1 before it has its order."""

    node: int
    attempt: int
    round: int
    step: int


class WorkerExited(Message, frozen=True):
    node: int
    attempt: int
    rank: int
    code: int  # minus the signal's number if one killed it
    time: float
    by_us: bool
    status: RankStatus
    last_lines: list[str]
    log: str
    log_matches: tuple[LogMatch, ...] = ()
    collectives: int = 0
    attempt_times: AttemptTimes | None = None  # rank 0's


class WorkersStopped(Message, frozen=True):
    """Every process of the attempt on this node is dead."""

    node: int
    attempt: int


# About snapshots, which outlast the attempt that took them


class SnapshotBudget(Message, frozen=True):
    node: int
    mode: SnapshotMode
    reason: str


class HeldSnapshot(Struct, frozen=True):
    """A node's part of a snapshot, sealed and sound."""

    step: int
    digest: str = ""  # of what should be the same on every node
    copied: bool = False  # its buddy has what only this node had
    due: bool = False  # it is to be stored


class SnapshotsHeld(Message, frozen=True):
    """The node holds just these, from the settled step on."""

    node: int
    attempt: int
    held: tuple[HeldSnapshot, ...]
    passed: int = 0  # it will come to hold no further step up to this one
    cost: float | None = None  # how long the newest stalled training, if that is typical
    forgot: bool = False  # the ranks want no restart from what was held before


class SnapshotFailed(Message, frozen=True):
    """A snapshot came to nothing. Only the ranks can find out more, or store in its place."""

    node: int
    attempt: int
    needs: Action


class Uploaded(Message, frozen=True):
    node: int
    write: int
    catalogs: tuple[bytes, ...]  # of its files, for the commit
    stall: float = 0.0


class Committed(Message, frozen=True):
    node: int
    write: int
    size: int
    warning: str | None = None


class UploadFailed(Message, frozen=True):
    """An upload or a commit has failed."""

    node: int
    write: int
    reason: str | None  # None: the snapshot was given up for want of memory


UploadEvent: TypeAlias = Uploaded | Committed | UploadFailed
SnapshotEvent: TypeAlias = SnapshotBudget | SnapshotsHeld | SnapshotFailed | UploadEvent

AttemptEvent: TypeAlias = (
    WorkersStarted
    | Heartbeat
    | MemoryReport
    | WaitReport
    | InspectionReport
    | NodeDiagnostics
    | RankReport
    | HoldReport
    | WorkerExited
    | WorkersStopped
)

AgentEvent: TypeAlias = NodeReady | HealthReport | NodeDraining | AttemptEvent | SnapshotEvent


# From the launcher and the supervisor's own loop


class NodeLost(Message, frozen=True):
    node: int
    reason: str


class Signalled(Message, frozen=True):
    number: int = signal.SIGTERM.value  # any but SIGINT is a preemption


class RayDied(Message, frozen=True):
    """One of the head's own servers. Calls to the agents that there are still work for a while."""

    server: str


class StacksRequested(Message, frozen=True):
    native: bool


class Tick(Message, frozen=True):
    pass


Event: TypeAlias = AgentEvent | NodeLost | RayDied | Signalled | StacksRequested | Tick


# From the supervisor to the launcher, beside the journal's entries


class Stacks(Message, frozen=True):
    text: str
    attempt: int | None  # whose evidence it is; None if it answers `StacksRequested`


# From an agent to its launcher


class Output(Message, frozen=True):
    """Whole lines that a rank wrote."""

    stream: Stream
    data: bytes
