"""The journal's entries.

Tags and field names are stored. Add a field with a default, and never change a stored name.
"""

from typing import Literal, TypeAlias

from msgspec import Struct, field

EndState: TypeAlias = Literal["finished", "failed", "preempted", "interrupted"]

FROM_MEMORY = "memory"  # the source of a restored snapshot
INCIDENTS = "incidents"  # in the run folder


def stacks_file(attempt: int) -> str:
    """What an incident names as its `stacks`."""
    return f"{INCIDENTS}/{attempt}/stacks.txt"


class _Entry(Struct, frozen=True, tag_field="type"):
    """Each subclass gives its stored tag explicitly, so that the class can be renamed."""


class Launched(_Entry, frozen=True, tag="Launched"):
    run_id: str
    name: str
    host: str
    pid: int
    generation: int
    experiment: dict[str, str]
    checkpoint_url: str
    step: int  # of the newest checkpoint there, or 0
    control: str | None = None  # the socket at which the launcher takes requests


class AttemptStarted(_Entry, frozen=True, tag="AttemptStarted"):
    attempt: int
    world_size: int
    reason: str


class RanksStarted(_Entry, frozen=True, tag="RanksStarted"):
    attempt: int
    host: str
    pids: dict[int, int]


class Resumed(_Entry, frozen=True, tag="Resumed"):
    attempt: int
    step: int
    source: str
    steps_lost: int | None  # None if no attempt of this launch came before
    seconds: float | None  # since the incident
    by_framework: bool = False  # `source` is a checkpoint of an adapter's framework
    from_peers: bool = False  # some node got the snapshot from the others


class CheckpointStored(_Entry, frozen=True, tag="Stored"):
    attempt: int
    step: int
    seconds: float
    size: int
    stall: float | None = None  # how long training waited, if it was written in the background
    place: str | None = None  # if it is a checkpoint of an adapter's framework


class SnapshotModeChanged(_Entry, frozen=True, tag="Snapshotting"):
    """What a node keeps in memory from now on."""

    host: str
    mode: str
    reason: str


class IdleNode(Struct, frozen=True):
    host: str
    reason: str


class Membership(_Entry, frozen=True, tag="Membership"):
    """The nodes of a run that may have several."""

    used: int
    idle: int
    reasons: tuple[IdleNode, ...]  # for the first of those
    waiting: str | None = None  # for what, if there are too few


class AttemptTimes(Struct, frozen=True):
    """How rank 0 has spent an attempt, in seconds. The first three follow each other."""

    before: float  # from its start to its loop
    first: float  # its first step, compiles and all
    rest: float  # its later steps, and whatever the script did between them
    saving: float  # left out of those
    steps: int  # that it ran to their end
    step: int  # that it came to


class AttemptTimed(_Entry, frozen=True, tag="Worked"):
    """An attempt that reached its loop is over."""

    attempt: int
    attempt_times: AttemptTimes = field(name="stint")
    seconds: float  # from its start until it was ended


class Incident(_Entry, frozen=True, tag="Incident"):
    attempt: int
    kind: str
    ranks: list[int]  # the culprits
    step: int | None
    summary: str
    evidence: str
    log: str | None = None
    details: tuple[str, ...] = ()  # the short form's lines below the summary
    excerpt: tuple[str, ...] = ()  # what of the evidence fits on one screen
    advice: tuple[str, ...] = ()
    causes: tuple[str, ...] = ()  # the names of the known ones that match
    stacks: str | None = None  # the file with all of them, within the run folder
    rows: str | None = None  # of the step's batch, once the failure has repeated
    replay: str | None = None  # a command


class HangSuspected(_Entry, frozen=True, tag="Suspected"):
    """The attempt stands still. Nothing is killed for it."""

    incident: Incident  # what it would be


class HangResolved(_Entry, frozen=True, tag="Moved"):
    """The attempt that was suspected goes on."""

    seconds: float  # for which it stood still


class StepSkipped(_Entry, frozen=True, tag="Skipped"):
    step: int


class Restarting(_Entry, frozen=True, tag="Restarting"):
    failures: int
    allowed: int
    delay: float
    planned: bool = False  # and so not counted


class Notice(_Entry, frozen=True, tag="Notice"):
    text: str
    warning: bool = False


class RankGroup(Struct, frozen=True):
    ranks: list[int]
    step: int
    phase: str


class Progress(_Entry, frozen=True, tag="Progress"):
    attempt: int
    step: int
    total: int | None
    metrics: dict[str, float | None]  # None stands for a value that is not finite
    groups: list[RankGroup]
    attempt_times: AttemptTimes | None = field(default=None, name="stint")
    snapshot: int | None = None  # the step of the newest good one


class StepMetrics(_Entry, frozen=True, tag="Measured"):
    """The metrics that the commit of this step was given."""

    attempt: int
    step: int
    metrics: dict[str, float | None]  # as in `Progress`


class PhaseChanged(_Entry, frozen=True, tag="Phased"):
    """Most ranks are now in this phase."""

    attempt: int
    step: int
    phase: str


class RankSamples(_Entry, frozen=True, tag="Sampled"):
    """Each list is by rank, with None for what is not known."""

    attempt: int
    memory: list[int | None]  # MiB on the host, with the rank's children
    step_seconds: list[float | None]  # on average, since the sample before
    waiting: list[float | None]  # the share of the time spent in collectives


class Ended(_Entry, frozen=True, tag="Ended"):
    state: EndState
    exit_code: int
    reason: str


HistoryEntry: TypeAlias = StepMetrics | PhaseChanged | RankSamples

Entry: TypeAlias = (
    Launched
    | AttemptStarted
    | RanksStarted
    | Resumed
    | CheckpointStored
    | SnapshotModeChanged
    | Membership
    | AttemptTimed
    | Incident
    | HangSuspected
    | HangResolved
    | StepSkipped
    | Restarting
    | Notice
    | Progress
    | HistoryEntry
    | Ended
)
