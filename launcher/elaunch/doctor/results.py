"""The definition of a check, and the messages that a check sends."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

import msgspec

from elaunch.protocol.text import encodable, shorten
from elaunch.system.redaction import redact

CheckStatus: TypeAlias = Literal["ok", "warning", "failure"]

_LONGEST_TEXT = 600


class CheckResult(msgspec.Struct, frozen=True, tag=True):
    """One line of the output."""

    name: str
    status: CheckStatus
    summary: str
    fix: str | None


class FoundDevices(msgspec.Struct, frozen=True, tag=True):
    """The accelerators that a check has found, for the checks that depend on it."""

    gpus: int = 0
    tpus: int = 0
    cuda: int | None = None  # the newest major version that the driver runs
    rocm: bool = False  # the GPUs are AMD's


class ScratchFolder(msgspec.Struct, frozen=True, tag=True):
    """A check is about to create this folder, which must be removed even if the check is killed."""

    path: bytes
    shown: str


CheckMessage: TypeAlias = CheckResult | FoundDevices | ScratchFolder


@dataclass(frozen=True)
class Check:
    name: str
    body: Callable[[], Iterator[CheckMessage]]
    fix: str  # shown if the check crashes or hangs
    limit: float = 30.0  # the timeout for each message, in seconds
    cleanup: Callable[[str], None] | None = None  # removes the check's ScratchFolder
    grace: float = 0.0  # seconds that the check's child processes get to clean up


def ok(name: str, summary: str) -> CheckResult:
    return CheckResult(name, "ok", _safe(summary), None)


def warning(name: str, summary: str, fix: str) -> CheckResult:
    return CheckResult(name, "warning", _safe(summary), _safe(fix))


def failure(name: str, summary: str, fix: str) -> CheckResult:
    return CheckResult(name, "failure", _safe(summary), _safe(fix))


def _safe(text: str) -> str:
    # Redact first: a secret would not be recognised after it is shortened or its spaces change.
    return shorten(" ".join(redact(encodable(text)).split()), _LONGEST_TEXT)
