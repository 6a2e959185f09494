"""The commands that the supervisor sends to an agent. The replies are in `events`."""

from typing import TypeAlias

from elaunch.protocol.entries import Entry
from elaunch.protocol.events import Action, Message, SnapshotKey, SnapshotOrigin
from elaunch.protocol.plan import RankContext, RetryPlan, StandbyLimits


class Start(Message, frozen=True):
    """Start the node's workers for a new attempt. The agent replies with `WorkersStarted`."""

    attempt: int
    node_rank: int
    nodes: int
    address: str
    ports: tuple[int, int]
    restarts: int
    max_restarts: int
    retry_plan: RetryPlan
    snapshot: int | None = None  # the step to restore from memory; other snapshots are dropped
    period: int = 0  # steps between snapshots, as in `StepOrder`
    after_oom: bool = False
    taken_in: int = 0  # the attempt that took that snapshot
    storing: tuple[tuple[int, int], ...] = ()  # snapshots still to be stored, as (attempt, step)
    kept: tuple[SnapshotKey, ...] = ()  # as in `KeepSnapshots`
    accelerated: tuple[str, ...] = ()  # the frameworks that must not fall back to the CPU
    stored_step: int = 0  # as in `RankContext`
    promotes: bool = False  # the workers are those of the standby


class CheckStandbyRoom(Message, frozen=True):
    """Find which of `limits` the node has room for.

    The reply is `StandbyRoom` or `StandbyDropped`.
    """

    attempt: int  # the running one
    limits: StandbyLimits


class PrepareStandby(Message, frozen=True):
    """Start the next attempt's workers as a standby. The agent sends `StandbyReport`s."""

    start: Start
    limits: StandbyLimits


class DiscardStandby(Message, frozen=True):
    """Kill the standby, if there still is one. The reply is `StandbyStopped`."""

    is_stuck: bool = False  # If so, first write its stacks to its logs.


class CheckFiles(Message, frozen=True):
    """From an agent to a standby's rank. The reply is `StandbyWaiting` or `StandbyRefusal`."""


class Promotion(Message, frozen=True):
    """From an agent to a standby's rank: go on as a rank of the attempt."""

    rank_context: RankContext


class CheckHealth(Message, frozen=True):
    """Check that the node can train and can reach `peers`. The reply is a `HealthReport`."""

    peers: tuple[int, ...]
    devices: int = 0  # how many accelerators the job is known to need
    again: bool = False  # this is a repeated check, after a failure on the node
    start_runtime: bool = False  # also check that CUDA starts, which takes seconds


class SetLease(Message, frozen=True):
    """Stop the ranks after this long without contact, from now on. The reply is `LeaseSet`."""

    seconds: float


class Hold(Message, frozen=True):
    """Make each rank wait for a `StepOrder` before its next step. The reply is a `HoldReport`.

    This is the first half of agreeing on a step at which all ranks save, check or stop.
    """

    attempt: int
    round: int


class StepOrder(Message, frozen=True):
    """Have every rank carry out `actions` at `step`. The agent forwards this to its ranks.

    The supervisor sends it when every node has answered the `Hold`.
    """

    attempt: int
    step: int
    actions: frozenset[Action]
    period: int = 0  # from `step` on, snapshot at or just past each multiple of this; 0 is never


class Inspect(Message, frozen=True):
    """Collect the ranks' stacks and current collectives. The reply is an `InspectionReport`."""

    attempt: int
    round: int
    native: bool  # also read native frames, which pauses each process briefly


class ForwardSignal(Message, frozen=True):
    """Send this signal to every worker of the attempt."""

    attempt: int
    signal: int


class InterruptExit(Message, frozen=True):
    """Make these ranks, whose scripts have finished, stop waiting for what blocks their exit."""

    attempt: int
    ranks: frozenset[int]
    force: bool  # kill a Python inside a program, so that the program can go on


class Kill(Message, frozen=True):
    """Kill every process of the attempt. The agent sends `WorkersStopped` when all are dead."""

    attempt: int


class SnapshotSettled(Message, frozen=True):
    """The snapshot of this step is good on every node, so the agent may free older ones."""

    attempt: int
    step: int


class DropSnapshot(Message, frozen=True):
    """Free the snapshot of this step, because it will never be good on every node."""

    attempt: int
    step: int
    differs: bool = False  # the nodes' replicas differ; the ranks' own save will name the leaves


class AdoptSnapshot(Message, frozen=True):
    """Hold the inherited parts of this snapshot as if this agent had taken it."""

    origin: SnapshotOrigin


class FetchBackups(Message, frozen=True):
    """Keep this snapshot, and copy these nodes' parts. The reply for each is a `BackupReport`."""

    snapshot: SnapshotKey
    owners: tuple[tuple[int, int], ...]  # the node rank of each part, and the node that has it


class KeepSnapshots(Message, frozen=True):
    """When newer snapshots settle, keep the slots and backups of only these older ones."""

    kept: tuple[SnapshotKey, ...]


class Upload(Message, frozen=True):
    """Write the node's share of a snapshot to storage.

    The reply is `Uploaded` or `UploadFailed`.
    """

    upload_id: int  # the replies repeat it
    step: int
    tries: int  # the number of earlier uploads of this snapshot
    # (index, count) among the snapshot's holders; None if the node is not one.
    share: tuple[int, int] | None
    backups: tuple[int, ...] = ()  # also write the node's backups of these node ranks' parts
    taken_in: int = 0  # the attempt that took the snapshot


class Commit(Message, frozen=True):
    """Turn the uploaded files into a checkpoint. The reply is `Committed` or `UploadFailed`.

    The supervisor sends it to one node, with the catalogs from every node's `Uploaded`.
    """

    upload_id: int
    tries: int
    catalogs: tuple[bytes, ...]


class ReleaseSnapshot(Message, frozen=True):
    """The snapshot of this step no longer has to be kept for an upload."""

    step: int
    stored: bool | None  # False if an upload failed; None if it was not stored for another reason


SnapshotCommand: TypeAlias = (
    SnapshotSettled
    | DropSnapshot
    | AdoptSnapshot
    | FetchBackups
    | KeepSnapshots
    | Upload
    | Commit
    | ReleaseSnapshot
)


class ShowEntry(Message, frozen=True):
    """Show this journal entry on the console of a follower's launcher."""

    entry: Entry


AgentCommand: TypeAlias = (
    Start
    | CheckStandbyRoom
    | PrepareStandby
    | DiscardStandby
    | CheckHealth
    | Hold
    | StepOrder
    | Inspect
    | ForwardSignal
    | InterruptExit
    | Kill
    | SnapshotCommand
    | ShowEntry
)
NodeCommand: TypeAlias = AgentCommand | SetLease  # The agent's actor keeps the lease.
