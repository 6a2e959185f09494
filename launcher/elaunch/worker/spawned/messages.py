"""What a worker's descendants tell the agent. A connection begins with one `SpawnedRequest`."""

from typing import TypeAlias

from elaunch.protocol.events import Message


class ContextRequest(Message, frozen=True):
    """A Python is about to install the probe. The answer is the attempt's `RankContext`."""


class LauncherIndex(Message, frozen=True):
    """The number that a launcher gave a process. It suggests the rank until the process joins."""

    index: int
    size: int = 0  # 0 if the launcher counts only its own children, as `mp.spawn` does
    is_rank: bool = False  # the process is a rank even if it never joins a group, as under MPI


class SpawnedHello(Message, frozen=True):
    """A process asks to be watched. The connection then becomes its channel.

    It comes with the descriptors of its standard output and error. The answer is `SpawnedWelcome`.
    """

    worker: int
    index: LauncherIndex | None


class SpawnedWelcome(Message, frozen=True):
    """It comes with three descriptors: the new standard output and error, and the status page."""


class ChildReaped(Message, frozen=True):
    """A parent has learnt how its child ended, which the agent cannot always find out."""

    pid: int
    code: int


SpawnedRequest: TypeAlias = ContextRequest | SpawnedHello | ChildReaped
