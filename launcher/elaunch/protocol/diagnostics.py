"""What can be learned about a rank or a node when something looks wrong."""

import enum
from collections.abc import Iterable
from typing import Annotated, Literal

from msgspec import Meta, Struct

Text = Annotated[str, Meta(min_length=1, max_length=2000)]
# Plain words, not patterns: no pattern of a user's can then hold up the reading of a log.
Words = Annotated[str, Meta(min_length=3, max_length=200)]

HOST_OOM = "host-out-of-memory"
XLA_WAITING = "xla-waiting"  # a rank that logs it waits for other ranks


class Cause(Struct, frozen=True, forbid_unknown_fields=True):
    name: Text
    contains: Annotated[tuple[Words, ...], Meta(max_length=50)]
    advice: Text
    kind: Literal["crash", "device", "oom", "rendezvous"] = "crash"
    fatal: bool = False  # a rank that logs it and then stands still will never go on
    secondary: bool = False  # often the result of another rank's trouble
    cleared_by: Annotated[tuple[Words, ...], Meta(max_length=50)] = ()


def matching(causes: Iterable[Cause], text: str) -> list[Cause]:
    return [cause for cause in causes if any(words in text for words in cause.contains)]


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
    unresponsive: bool = False  # its probe was asked, and could not answer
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
