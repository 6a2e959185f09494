"""What a launcher and its Ray process tell each other, and what a head tells those who join it."""

from msgspec import Struct

from elaunch.protocol.entries import Ended
from elaunch.protocol.events import Message
from elaunch.protocol.plan import LaunchPlan, NodeConfig, RunConfig, StandaloneConfig


class JobSpec(Message, frozen=True):
    """The head's job. It is read only by a node of the same `versions`."""

    fixed: dict[str, str]  # a node must have the same
    experiment: dict[str, str]  # and these too, with nodes.strict
    run: RunConfig
    nodes: NodeConfig
    claim: bytes  # the head's on checkpoint.url


class ExternalCluster(Struct, frozen=True):
    """An existing Ray cluster."""

    address: str
    gpus: int | None  # for each node. None: one for each worker, if the cluster has any
    cpus: int
    code: str | None  # the folder to send
    left_out: tuple[str, ...]  # of that
    tpus: int = 0  # chips, for each node


class SupervisorConfig(Message, frozen=True):
    """For the supervisor."""

    plan: LaunchPlan
    needs_store: bool = False
    hosting: tuple[int, JobSpec] | None = None  # with the port
    external_cluster: tuple[ExternalCluster, StandaloneConfig] | None = None


class HeadEndRecord(Struct, frozen=True):
    """What a head leaves at checkpoint.url."""

    generation: int
    time: float
    ended: Ended
    version: int = 1


class JoinRefused(Message, frozen=True):
    """Bad input, found by way of Ray."""

    text: str


class JoinPostponed(Message, frozen=True):
    """The head cannot be joined just now."""

    reason: str
