"""Requests from `elaunch stacks`. Only the run's user can enter the socket's folder."""

import socket
import threading
from typing import Any

import msgspec

from elaunch.channel import Channel
from elaunch.events import Stacks, StacksWanted


class Control:
    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._new: list[Channel[StacksWanted]] = []
        self._waiting: list[Channel[StacksWanted]] = []

    def sources(self) -> list[Any]:
        return [self._listener, *self._new]

    def requests(self, ready: list[Any]) -> list[StacksWanted]:
        if self._listener in ready:
            self._new.append(Channel(self._listener.accept()[0], StacksWanted))
        requests: list[StacksWanted] = []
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
        def send(client: Channel[StacksWanted]) -> None:
            client.send(stacks)
            client.close()

        # A client that has stopped reading must not hold up the launcher.
        while self._waiting:
            threading.Thread(target=send, args=(self._waiting.pop(),), daemon=True).start()
