"""The vocabulary that ranks, agents and the supervisor share. Events report; commands ask."""

import enum
from typing import Literal, TypeAlias

from msgspec import Struct

IncidentKind: TypeAlias = Literal[
    "crash", "hang", "rendezvous", "silent-exit", "storage", "node-lost", "preempted"
]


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
    """What all ranks do at an agreed step. Each of them stores a checkpoint."""

    SAVE = "save"
    FINISH = "finish"
    PAUSE = "pause"  # then exit, to be resumed by a later launch


def covers(actions: frozenset[Action], wanted: Action) -> bool:
    return wanted in actions or (wanted is Action.SAVE and bool(actions))


# The phases that all ranks go through together, so that none leaves before all have entered.
SAVING, RESTORING = "checkpoint", "restore"


class Position(Struct, frozen=True):
    """What a rank's page says."""

    stage: Stage = Stage.STARTING
    step: int = 0  # finished steps
    uses_api: bool = False
    phase: str = ""
    timeout: float = 0.0  # of the phase, or the script's own for its rendezvous
    done: bool = False  # the script has succeeded and its exit handlers have run


# From a rank to its agent


class Measured(Message, frozen=True):
    step: int
    total: int | None
    metrics: dict[str, float]


class Restored(Message, frozen=True):
    step: int
    source: str


class Saved(Message, frozen=True):
    step: int
    seconds: float
    size: int | None  # None: the save was dropped


class Said(Message, frozen=True):
    text: str
    warning: bool


class Asked(Message, frozen=True):
    action: Action
    orders_read: int


class Raised(Message, frozen=True):
    time: float
    summary: str
    traceback: str
    kind: IncidentKind = "crash"
    exit_code: int | None = None  # the run's, if no restart could help


RankMessage: TypeAlias = Measured | Restored | Saved | Said | Asked | Raised


# From an agent to the supervisor


class NodeReady(Message, frozen=True):
    """The node has no ranks, and holds these ports for an attempt."""

    node: int
    host: str
    address: str
    ports: tuple[int, int]  # for torch's store and for JAX's coordinator


class Started(Message, frozen=True):
    node: int
    attempt: int
    pids: dict[int, int]


class Observed(Message, frozen=True):
    """The node's live ranks, grouped by position. It is also the node's heartbeat."""

    node: int
    attempt: int | None
    groups: list[tuple[Position, list[int]]]
    moves: int  # grows whenever a rank finishes a step or enters or leaves a phase


class Relayed(Message, frozen=True):
    node: int
    attempt: int
    rank: int
    message: RankMessage


class Held(Message, frozen=True):
    """No rank of the node will finish a step past `step` + 1 before it has its order."""

    node: int
    attempt: int
    round: int
    step: int


class Exited(Message, frozen=True):
    node: int
    attempt: int
    rank: int
    code: int  # minus the signal's number if one killed it
    time: float
    by_us: bool
    position: Position
    last_lines: list[str]
    log: str


class Cleared(Message, frozen=True):
    """Every process of the attempt on this node is dead."""

    node: int
    attempt: int


AgentEvent: TypeAlias = NodeReady | Started | Observed | Relayed | Held | Exited | Cleared


# From the launcher and the supervisor's own loop


class NodeLost(Message, frozen=True):
    node: int
    reason: str


class Signalled(Message, frozen=True):
    interrupt: bool  # Ctrl-C; otherwise a preemption


class Tick(Message, frozen=True):
    pass


Event: TypeAlias = AgentEvent | NodeLost | Signalled | Tick


# From the supervisor to an agent


class Start(Message, frozen=True):
    attempt: int
    node_rank: int
    nodes: int
    address: str
    ports: tuple[int, int]
    restarts: int
    max_restarts: int


class Hold(Message, frozen=True):
    attempt: int
    round: int


class Order(Message, frozen=True):
    """Answers a hold. The agent passes it on to its ranks."""

    attempt: int
    step: int
    actions: frozenset[Action]


class Forward(Message, frozen=True):
    attempt: int
    signal: int


class Kill(Message, frozen=True):
    attempt: int


AgentCommand: TypeAlias = Start | Hold | Order | Forward | Kill


# From an agent to its launcher


class Output(Message, frozen=True):
    """Whole lines that a rank wrote."""

    stream: Literal[1, 2]
    data: bytes
