"""The evidence that agents collect about a rank or a node, and the known causes of failure."""

import enum
from collections.abc import Iterable
from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct

Text = Annotated[str, Meta(min_length=1, max_length=2000)]
# A cause is matched by plain text, because a user's regular expression could stall log reading.
Words = Annotated[str, Meta(min_length=3, max_length=200)]

HOST_OOM = "host-out-of-memory"
XLA_WAITING = "xla-waiting"  # a rank that logs this cause is waiting for other ranks


class Cause(Struct, frozen=True, forbid_unknown_fields=True):
    """A known cause of failure from `configs/causes.yaml` or the user's own file.

    A log line matches it if the line has any text in `contains`. A later line with any text in
    `cleared_by` cancels the match.
    """

    name: Text
    contains: Annotated[tuple[Words, ...], Meta(max_length=50)]
    advice: Text
    kind: Literal["crash", "device", "oom", "rendezvous"] = "crash"
    fatal: bool = False  # a rank that logs it and then stalls will never recover
    secondary: bool = False  # it is often the result of another rank's failure
    cleared_by: Annotated[tuple[Words, ...], Meta(max_length=50)] = ()


def matching(causes: Iterable[Cause], text: str) -> list[Cause]:
    return [cause for cause in causes if any(words in text for words in cause.contains)]


class FrameTag(enum.Enum):
    """The role of a stack frame. The agent sets it, so the policy needs no module names."""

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
    frames: tuple[Frame, ...]  # innermost first
    blocked: bool = False  # it waits for a lock with no timeout, so only another thread can wake it


ProcessState: TypeAlias = Literal["", "stopped", "stopped by a debugger", "in disk wait"]


class ProcessStacks(Struct, frozen=True):
    """The stacks of one process's threads."""

    pid: int
    name: str
    state: ProcessState
    threads: tuple[ThreadStack, ...]  # main thread first
    note: str = ""  # the kernel function that it waits in, or why there are no stacks


class Collective(Struct, frozen=True):
    """One collective operation of a rank.

    Every member of the group must run the same operation at the same `group` and `number`.
    """

    name: str
    group: str
    number: int
    shapes: str = ""
    members: tuple[int, ...] | None = None  # None: all ranks, or not known
    usual: bool = True  # this rank has completed a similar collective before
    size: str = ""  # element types and counts, if they must agree between ranks
    queued: bool = False  # the rank has issued it, but its GPU has not started it
    timeout: float = 0.0  # the framework's default timeout, if elaunch has lifted that


class Usage(Struct, frozen=True, array_like=True):
    """What a rank and its descendants have used since the rank's previous inspection."""

    seconds: float = 0.0  # the time since then; 0 at the first inspection
    cpu: float = 0.0  # seconds, without those of background threads
    io: int = 0  # bytes, through files, pipes and TCP connections


class RankInspection(Struct, frozen=True):
    """The state of one rank when its agent inspected it."""

    rank: int
    processes: tuple[ProcessStacks, ...] = ()  # the rank's own process, then its descendants
    unresponsive: bool = False  # the rank's probe was asked and did not answer
    waits_in: Collective | None = None
    last: Collective | None = None
    collectives: int = 0
    optimizer_steps: int = 0
    last_lines: tuple[str, ...] = ()
    usage: Usage | None = None  # None if it could not be measured


class LogMatch(Struct, frozen=True):
    """A log line that matches a known cause, from a rank that has made little progress since."""

    rank: int
    cause: str
    line: str
    time: float
    doubted: bool = False  # the rank logged this cause before and kept training
    passed: bool = False  # the rank has made a few more calls, as Python can after a device fails


class MemoryGrowth(Struct, frozen=True):
    """How many bytes one kind of process of a rank has gained during one phase."""

    rank: int
    process: str
    phase: str
    size: int
