"""What a Python inside a program says to the fork server, on a new connection each time.

A request is one line of JSON, so that a Python without elaunch can send one too.
"""

import os
import socket
from collections.abc import Mapping
from typing import TypeAlias

import msgspec

from elaunch.channel import Channel
from elaunch.commands import Order
from elaunch.events import Raised
from elaunch.plan import Seat

PROGRAM_VARIABLE = "ELAUNCH_PROGRAM"  # RANK:SOCKET
SITE_FOLDER = os.path.join(os.path.dirname(__file__), "site")
SITE_ALONE = SITE_FOLDER + os.sep  # its spelling where it takes the place of an empty PYTHONPATH


class _Request(msgspec.Struct, frozen=True, tag=True):
    rank: int


class Hello(_Request, frozen=True):
    version: str
    python: str
    place: str  # see `place_in`


class Lacking(_Request, frozen=True):
    """This Python cannot import elaunch."""

    python: str
    reason: str
    has_framework: bool


class Claim(_Request, frozen=True):
    """This Python trains. It is `firm` if it uses the API or joins a group, and not only steps."""

    firm: bool
    place: str


class Goodbye(_Request, frozen=True):
    code: int = 0  # it is also 0 if it is not known
    raised: Raised | None = None
    orders: list[Order] = []  # all that the rank has been sent


class Answer(msgspec.Struct, frozen=True):
    """One that grants a claim comes with two descriptors: the page and the channel."""

    seat: Seat | None = None  # None for a refusal
    is_leader: bool = False  # the process is the program itself, as after `exec python`
    orders: list[Order] = []  # that earlier Pythons of the rank have read
    is_ending: bool = False  # an earlier one has failed or paused, so no other may train


Request: TypeAlias = Hello | Lacking | Claim | Goodbye


def place_in(environment: Mapping[str, str]) -> str:
    """It changes if the program runs another launcher, whose ranks are not ours."""
    return f"RANK={environment.get('RANK')} and WORLD_SIZE={environment.get('WORLD_SIZE')}"


def ask(path: str, request: Request, descriptors: int = 0) -> tuple[Answer, list[int]]:
    """A fork server that cannot be reached counts as a refusal."""
    with socket.socket(socket.AF_UNIX) as connection:
        channel: Channel[Answer] = Channel(connection, Answer)
        try:
            connection.connect(path)
            connection.sendall(msgspec.json.encode(request) + b"\n", socket.MSG_NOSIGNAL)
            answer = channel.receive()
        except (OSError, EOFError, msgspec.DecodeError):
            return Answer(), []
        return answer, channel.take_descriptors(descriptors if answer.seat else 0)
