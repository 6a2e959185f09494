"""What can be learned about a rank or a node when something looks wrong."""

import enum
from typing import Literal

from msgspec import Struct


class FrameTag(enum.Enum):
    """What a stack frame is to elaunch. The agent sets it, so the policy knows no file of ours."""

    NONE = "none"  # the script, a recipe or a library
    ELAUNCH = "elaunch"
    KV_STORE = "kv_store"  # waits for a message from another rank
    TORCH_SENSOR = "torch_sensor"  # wraps torch's `Work.wait`


class Frame(Struct, frozen=True, array_like=True):
    function: str
    file: str
    line: int
    tag: FrameTag = FrameTag.NONE


class ThreadStack(Struct, frozen=True):
    name: str
    frames: tuple[Frame, ...]  # the innermost first


class ProcessStacks(Struct, frozen=True):
    pid: int
    name: str
    state: Literal["", "stopped", "in disk wait"]
    threads: tuple[ThreadStack, ...]  # the main one first
    note: str = ""  # where the kernel has it waiting, or why there are no threads


class Collective(Struct, frozen=True):
    """`group` and `number` are its place: every member must have the same operation there."""

    name: str
    group: str
    number: int
    shapes: str = ""
    members: tuple[int, ...] | None = None  # None: all ranks, or not known
    usual: bool = True  # this rank has been through the like of it before
    size: str = ""  # types and counts of elements, where they must agree between ranks
    queued: bool = False  # the rank has issued it, and its GPU has not come to it
    timeout: float = 0.0  # the framework's default for it, if elaunch has lifted that


class RankInspection(Struct, frozen=True):
    """One rank, as an inspection found it."""

    rank: int
    processes: tuple[ProcessStacks, ...] = ()  # its own, then its descendants
    mute: bool = False  # its probe was asked, and could not answer
    waits_in: Collective | None = None
    last: Collective | None = None
    collectives: int = 0
    optimizer_steps: int = 0
    last_lines: tuple[str, ...] = ()


class LogMatch(Struct, frozen=True):
    """A log line that matches a known cause, from a rank that has hardly gone on since."""

    rank: int
    cause: str
    line: str
    time: float
    doubted: bool = False  # the rank has logged the like before, and trained on
    passed: bool = False  # it has made a few more calls, as Python may after its device has failed


class MemoryGrowth(Struct, frozen=True):
    rank: int
    process: str
    phase: str
    size: int
