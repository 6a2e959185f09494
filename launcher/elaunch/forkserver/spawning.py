"""What turns a forked process into a rank, whether it goes on warm or starts Python anew."""

import os
import signal

import msgspec

from elaunch.protocol.events import Message
from elaunch.protocol.plan import JOB_VARIABLE, RankContext
from elaunch.system import processes

PROGRAM = "--"  # a target that begins with this is a command, and no script or module


class Spawn(Message, frozen=True):
    """Comes with four descriptors: standard output, standard error, the page and the channel."""

    rank: int
    rank_context: RankContext
    environment: dict[str, str]
    defaults: dict[str, str]  # for variables that the user has not set


class Forked(Message, frozen=True):
    pid: int
    news: list[str]  # for the user: why the start is not as warm as it could be


def enter_rank(request: Spawn, descriptors: list[int]) -> dict[str, str]:
    """Returns the rank's environment."""
    stdout, stderr, page, channel = descriptors
    for stream, pipe in ((1, stdout), (2, stderr)):
        os.dup2(pipe, stream)
        os.close(pipe)
    os.setsid()  # out of reach of the terminal's Ctrl-C, and killable as a group
    processes.die_with_parent()
    for descriptor in (page, channel):
        os.set_inheritable(descriptor, True)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    rank_context = msgspec.structs.replace(request.rank_context, page=page, channel=channel)
    environment = {**request.defaults, **os.environ, **request.environment}
    return environment | {JOB_VARIABLE: msgspec.json.encode(rank_context).decode()}
