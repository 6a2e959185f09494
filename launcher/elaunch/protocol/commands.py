"""What the supervisor asks of an agent."""

from typing import TypeAlias

from elaunch.protocol.entries import Entry
from elaunch.protocol.events import Action, Message
from elaunch.protocol.plan import RetryPlan


class Start(Message, frozen=True):
    attempt: int
    node_rank: int
    nodes: int
    address: str
    ports: tuple[int, int]
    restarts: int
    max_restarts: int
    retry_plan: RetryPlan
    snapshot: int | None = None  # the step to restore from memory; all others are dropped
    period: int = 0  # as in `StepOrder`
    after_oom: bool = False
    taken_in: int = 0  # the attempt that took that snapshot
    storing: tuple[tuple[int, int], ...] = ()  # the snapshots yet to be stored: attempt and step
    backup_node: int | None = None  # the node that keeps copies of this one's own part
    accelerated: tuple[str, ...] = ()  # the frameworks that must not fall back to the CPU


class CheckHealth(Message, frozen=True):
    """Is the node fit to train on, and can it reach these?"""

    peers: tuple[int, ...]
    devices: int = 0  # that the job is known to need
    again: bool = False  # after a failure on the node
    start_runtime: bool = False  # also see whether CUDA starts, which takes seconds


class Hold(Message, frozen=True):
    attempt: int
    round: int


class StepOrder(Message, frozen=True):
    """Answers a hold. The agent passes it on to its ranks."""

    attempt: int
    step: int
    actions: frozenset[Action]
    period: int = 0  # from then on, a snapshot at or just past each multiple of this step; 0: none


class Inspect(Message, frozen=True):
    attempt: int
    round: int
    native: bool  # native frames too, for which a process is paused


class ForwardSignal(Message, frozen=True):
    attempt: int
    signal: int


class Kill(Message, frozen=True):
    attempt: int


class SnapshotGood(Message, frozen=True):
    """The snapshot of this step is good on every node, so older ones can go."""

    attempt: int
    step: int


class DropSnapshot(Message, frozen=True):
    """The snapshot of this step will never be good on every node."""

    attempt: int
    step: int
    differs: bool = False  # between the nodes. The ranks' own save will name the leaves.


class Upload(Message, frozen=True):
    """Write the node's share of a snapshot's files to the store."""

    write: int
    step: int
    tries: int  # earlier writes of this snapshot
    turn: tuple[int, int] | None  # its place among so many holders; None if it is none
    copy: bool  # also the files that it keeps for another node


class Commit(Message, frozen=True):
    write: int
    tries: int
    catalogs: tuple[bytes, ...]


class ReleaseSnapshot(Message, frozen=True):
    """The snapshot of this step is no longer to be stored."""

    step: int
    stored: bool | None  # None: for no fault of the writers'


SnapshotCommand: TypeAlias = SnapshotGood | DropSnapshot | Upload | Commit | ReleaseSnapshot


class ShowEntry(Message, frozen=True):
    """For the console of a launcher that is not the head's."""

    entry: Entry


AgentCommand: TypeAlias = (
    Start
    | CheckHealth
    | Hold
    | StepOrder
    | Inspect
    | ForwardSignal
    | Kill
    | SnapshotCommand
    | ShowEntry
)
