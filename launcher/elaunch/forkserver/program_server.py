"""The socket at which the Pythons of a node's programs reach the fork server."""

import contextlib
import os
import socket
import struct
from collections.abc import Mapping

import msgspec

from elaunch.forkserver.program_tracker import ProgramTracker
from elaunch.system.channel import Channel
from elaunch.system.helpers import listen
from elaunch.worker.program import messages
from elaunch.worker.program.messages import PROGRAM_VARIABLE, SITE_ALONE, SITE_FOLDER

_CREDENTIALS = struct.Struct("3i")  # pid, uid, gid


class ProgramServer:
    def __init__(self, path: str) -> None:
        self._path, self._listener = path, listen(path)
        self._clients: dict[socket.socket, bytearray] = {}  # with what each has sent so far

    def variables(self, rank: int, environment: Mapping[str, str]) -> dict[str, str]:
        """Those that make each Python of the rank's program attach."""
        users = environment.get("PYTHONPATH")
        path = os.pathsep.join([SITE_FOLDER, users]) if users else SITE_ALONE
        return {PROGRAM_VARIABLE: f"{rank}:{self._path}", "PYTHONPATH": path}

    def sources(self) -> list[socket.socket]:
        return [self._listener, *self._clients]

    def serve(self, ready: list[object], programs: Mapping[int, ProgramTracker]) -> None:
        """It never waits for a client, since one may be stopped at any moment."""
        if self._listener in ready:
            self._clients[self._listener.accept()[0]] = bytearray()
        for client in [client for client in self._clients if client in ready]:
            data = b""
            with contextlib.suppress(ConnectionError):
                data = client.recv(1 << 16)
            self._clients[client] += data
            if not data or data.endswith(b"\n"):
                with client, contextlib.suppress(msgspec.DecodeError):  # cut short by a kill
                    request = msgspec.json.decode(self._clients.pop(client), type=messages.Request)
                    _answer(client, request, programs)


def _answer(
    client: socket.socket, request: messages.Request, programs: Mapping[int, ProgramTracker]
) -> None:
    if program := programs.get(request.rank):
        # The kernel's word, which is right even for a client in another pid namespace.
        peer = client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        with contextlib.suppress(BrokenPipeError):
            Channel(client, None).send(*program.answer(request, _CREDENTIALS.unpack(peer)[0]))
