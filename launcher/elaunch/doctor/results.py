"""What a check is, and what it reports."""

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
    """The accelerators that a check has found, for the checks that build on it."""

    gpus: int = 0
    tpus: int = 0
    cuda: int | None = None  # the newest major version that the driver runs
    rocm: bool = False  # the GPUs are AMD's


class ScratchFolder(msgspec.Struct, frozen=True, tag=True):
    """A check is about to make this folder, which must go even if the check is cut short."""

    path: bytes
    shown: str


CheckMessage: TypeAlias = CheckResult | FoundDevices | ScratchFolder


@dataclass(frozen=True)
class Check:
    name: str
    body: Callable[[], Iterator[CheckMessage]]
    fix: str  # for when it crashes or hangs
    limit: float = 30.0  # seconds, for each of its messages
    sweep: Callable[[str], None] | None = None  # removes its Scratch
    grace: float = 0.0  # seconds for the processes that it started to clear up after themselves


def ok(name: str, summary: str) -> CheckResult:
    return CheckResult(name, "ok", _safe(summary), None)


def warning(name: str, summary: str, fix: str) -> CheckResult:
    return CheckResult(name, "warning", _safe(summary), _safe(fix))


def failure(name: str, summary: str, fix: str) -> CheckResult:
    return CheckResult(name, "failure", _safe(summary), _safe(fix))


def _safe(text: str) -> str:
    # In this order: a secret that has been cut or respaced would not be recognised.
    return shorten(" ".join(redact(encodable(text)).split()), _LONGEST_TEXT)
