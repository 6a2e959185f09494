"""What a rank and its node's keeper of snapshots say to each other."""

from typing import TypeAlias

from elaunch.protocol.events import Message


class RankHello(Message, frozen=True):
    attempt: int
    local_rank: int


class RankEnvironment(Message, frozen=True):
    """The first rank's, in which the keeper's writer finds the same credentials as it would."""

    environment: dict[bytes, bytes]
    folder: bytes


class Reserve(Message, frozen=True):
    """One that is `due` is to be stored: it waits for a slot, and all ranks get the same answer."""

    step: int
    size: int  # 0 is always refused
    due: bool


class Filled(Message, frozen=True):
    step: int
    data_size: int
    size: int
    audits: list[tuple[str, tuple[tuple[int, int], ...], int, str]]
    stall: float
    sampled: bool  # an ordinary snapshot, for which only a sample of the replicas was compared
    intact: bool


class OpenSnapshot(Message, frozen=True):
    """Asks for the snapshot that the attempt was started with."""


class Drain(Message, frozen=True):
    """Is answered once nothing is being written."""


class Forget(Message, frozen=True):
    """No attempt is to start from what is held now. It is answered like `Drain`."""


class DirectSaveSucceeded(Message, frozen=True):
    """The ranks have stored a step by themselves."""


Request: TypeAlias = (
    RankHello
    | RankEnvironment
    | Reserve
    | Filled
    | OpenSnapshot
    | Drain
    | Forget
    | DirectSaveSucceeded
)


class Granted(Message, frozen=True):
    """Comes with the slot's descriptor."""

    slot: int
    offset: int  # of the rank's region
    size: int
    live_slots: list[int]  # the slots that still exist


class Refused(Message, frozen=True):
    live_slots: list[int]


class SnapshotImages(Message, frozen=True):
    """Comes with a descriptor for each image that the node has: its own, and a copy."""

    node: int
    index_sizes: list[int]


class Drained(Message, frozen=True):
    stored_step: int | None  # the last step that the keeper stored


Reply: TypeAlias = Granted | Refused | SnapshotImages | Drained


class Fetch(Message, frozen=True):
    """To the relay: a piece of a file of another node's snapshot."""

    node: int
    file: str
    offset: int
    size: int


class Fetched(Message, frozen=True):
    data: bytes | None
