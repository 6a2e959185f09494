"""What a Python inside a program says to the fork server, on a new connection each time.

A request is one line of JSON, so that a Python without elaunch can send one too.
"""

import os
import socket
from collections.abc import Mapping
from typing import TypeAlias

import msgspec

from elaunch.protocol.commands import StepOrder
from elaunch.protocol.events import ExceptionReport
from elaunch.protocol.plan import RankContext
from elaunch.system.channel import Channel

PROGRAM_VARIABLE = "ELAUNCH_PROGRAM"  # RANK:SOCKET
SITE_FOLDER = os.path.join(os.path.dirname(__file__), "site")
SITE_ALONE = SITE_FOLDER + os.sep  # its spelling where it takes the place of an empty PYTHONPATH


class _ProgramRequest(msgspec.Struct, frozen=True, tag=True):
    rank: int


class ProgramHello(_ProgramRequest, frozen=True, tag="Hello"):
    version: str
    python: str
    place: str  # see `placement_of`


class ElaunchMissing(_ProgramRequest, frozen=True):
    """This Python cannot import elaunch."""

    python: str
    reason: str
    has_framework: bool


class RankClaim(_ProgramRequest, frozen=True):
    """This Python trains. It is `firm` if it uses the API or joins a group, and not only steps."""

    firm: bool
    place: str


class ProgramExit(_ProgramRequest, frozen=True):
    code: int = 0  # it is also 0 if it is not known
    raised: ExceptionReport | None = None
    orders: list[StepOrder] = []  # all that the rank has been sent


class ClaimAnswer(msgspec.Struct, frozen=True):
    """One that grants a claim comes with two descriptors: the page and the channel."""

    rank_context: RankContext | None = None  # None for a refusal
    is_leader: bool = False  # the process is the program itself, as after `exec python`
    orders: list[StepOrder] = []  # that earlier Pythons of the rank have read
    is_ending: bool = False  # an earlier one has failed or paused, so no other may train


ProgramRequest: TypeAlias = ProgramHello | ElaunchMissing | RankClaim | ProgramExit


def placement_of(environment: Mapping[str, str]) -> str:
    """It changes if the program runs another launcher, whose ranks are not ours."""
    return f"RANK={environment.get('RANK')} and WORLD_SIZE={environment.get('WORLD_SIZE')}"


def ask(path: str, request: ProgramRequest, descriptors: int = 0) -> tuple[ClaimAnswer, list[int]]:
    """A fork server that cannot be reached counts as a refusal."""
    with socket.socket(socket.AF_UNIX) as connection:
        channel: Channel[ClaimAnswer] = Channel(connection, ClaimAnswer)
        try:
            connection.connect(path)
            connection.sendall(msgspec.json.encode(request) + b"\n", socket.MSG_NOSIGNAL)
            answer = channel.receive()
        except (OSError, EOFError, msgspec.DecodeError):
            return ClaimAnswer(), []
        return answer, channel.take_descriptors(descriptors if answer.rank_context else 0)
