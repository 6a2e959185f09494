"""Takes requests from `elaunch stacks`. Only the run's user can enter the socket's folder."""

import socket
import threading
from typing import Any

import msgspec

from elaunch.protocol.events import Stacks, StacksRequested
from elaunch.system.channel import Channel


class StacksServer:
    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._new: list[Channel[StacksRequested]] = []
        self._waiting: list[Channel[StacksRequested]] = []

    def sources(self) -> list[Any]:
        return [self._listener, *self._new]

    def requests(self, ready: list[Any]) -> list[StacksRequested]:
        if self._listener in ready:
            self._new.append(Channel(self._listener.accept()[0], StacksRequested))
        requests: list[StacksRequested] = []
        for client in [client for client in self._new if client in ready]:
            try:
                asked = client.available()
            except msgspec.DecodeError:
                asked, client.closed = [], True
            if asked or client.closed:
                self._new.remove(client)
            if asked:
                self._waiting.append(client)
            elif client.closed:
                client.close()
            requests += asked
        return requests

    def answer(self, stacks: Stacks) -> None:
        def send(client: Channel[StacksRequested]) -> None:
            client.send(stacks)
            client.close()

        # A client that has stopped reading must not hold up the launcher.
        while self._waiting:
            threading.Thread(target=send, args=(self._waiting.pop(),), daemon=True).start()
