"""The fork server's side of the template: starting it, and asking it for ranks."""

import os
import select
import signal
import socket
from typing import Any, NoReturn

import msgspec

from elaunch.forkserver.spawning import Forked, Spawn
from elaunch.protocol.text import format_duration
from elaunch.system import processes
from elaunch.system.channel import Channel

_LONGEST_IMPORT = 120.0


class TemplateState(msgspec.Struct):
    """The state that a template starts with, and keeps when it restarts itself."""

    channel: int
    reader: int = -1  # the read end of the pipe that is the template's output as it starts
    records: list[int] = []
    attempt: int = -1
    ranks: int = -1  # the number of this node's ranks in that attempt
    unsafe: str | None = None  # this import, and all after it, are left to the ranks
    failing: list[str] = []  # only these imports are left to the ranks, and not later ones
    notices: list[str] = []


def exec_template(state: TemplateState, target: list[str], environment: dict[str, str]) -> NoReturn:
    """Turn this process into a template."""
    try:
        # Python checks at start-up whether its output is seekable, and a rank's output is a pipe.
        reader, pipe = os.pipe()
        os.set_inheritable(reader, True)
        state.reader = reader
        for stream in (1, 2):
            os.dup2(pipe, stream)
        for descriptor in (state.channel, *state.records):
            os.set_inheritable(descriptor, True)
        module = processes.python_command("elaunch.forkserver.template")
        os.execve(module[0], [*module, msgspec.json.encode(state).decode(), *target], environment)
    finally:
        os._exit(127)


class TemplateGone(Exception):
    """The template cannot start ranks any more. The message says why."""


class TemplateClient:
    def __init__(
        self, target: list[str], defaults: dict[str, str], lifeline: socket.socket
    ) -> None:
        self._lifeline = lifeline
        ours, theirs = socket.socketpair()
        with theirs:
            if (pid := os.fork()) == 0:
                exec_template(TemplateState(theirs.fileno()), target, defaults | dict(os.environ))
        self._pid = pid
        self._channel: Channel[Forked] = Channel(ours, Forked)

    def spawn(self, request: Spawn, descriptors: list[int]) -> Forked:
        """This waits for an import in progress, which a cold rank would have to make too."""
        self._channel.send(request, descriptors)
        sources: list[Any] = [self._channel, self._lifeline]
        if self._channel not in select.select(sources, [], [], _LONGEST_IMPORT)[0]:
            os.kill(self._pid, signal.SIGKILL)  # otherwise it would start this rank a second time
            raise TemplateGone(f"an import took over {format_duration(_LONGEST_IMPORT)}")
        try:
            forked = self._channel.receive()
        except EOFError:
            raise TemplateGone("the template process died") from None
        if not forked.pid:
            raise TemplateGone("the template process could not fork")
        return forked

    def close(self) -> None:
        self._channel.close()
