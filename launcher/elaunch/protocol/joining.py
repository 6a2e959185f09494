"""The messages between a launcher and its Ray process, and from the head to joining nodes."""

from msgspec import Struct, field

from elaunch.protocol.entries import Ended
from elaunch.protocol.events import Message
from elaunch.protocol.plan import LaunchPlan, NodeConfig, RunConfig, RunPast, StandaloneConfig


class JobSpec(Message, frozen=True):
    """The job, as the head publishes it for followers.

    A follower reads it only if it has the head's versions of elaunch, Ray and Python.
    """

    fixed: dict[str, str]  # settings that must be the same on every node
    experiment: dict[str, str]  # settings that must also be the same, if nodes.strict is set
    run: RunConfig
    nodes: NodeConfig
    claim: bytes  # the head's claim on checkpoint.url


class ExternalCluster(Struct, frozen=True):
    """An existing Ray cluster, and what to reserve on it for each node."""

    address: str
    gpus: int | None  # None: one for each worker, if the cluster has any
    cpus: int
    code: str | None  # the folder to send to the nodes
    left_out: tuple[str, ...]  # the parts of that folder not to send
    tpus: int = 0  # the number of chips


class SupervisorConfig(Message, frozen=True):
    """The head's launcher sends this to its supervisor as the first message."""

    plan: LaunchPlan
    needs_store: bool = False
    hosting: tuple[int, JobSpec] | None = None  # the port and the job, if followers may join
    external_cluster: tuple[ExternalCluster, StandaloneConfig] | None = None
    past: RunPast = field(default_factory=RunPast)


class HeadEndRecord(Struct, frozen=True):
    """The record that a head writes at checkpoint.url, so that followers learn how it ended."""

    generation: int
    time: float
    ended: Ended
    version: int = 1


class JoinRefused(Message, frozen=True):
    """A Ray process tells its launcher that it cannot connect or join because of bad input."""

    text: str


class JoinPostponed(Message, frozen=True):
    """A follower's Ray process tells its launcher that the head cannot be joined yet."""

    reason: str
