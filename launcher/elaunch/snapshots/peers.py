"""Fetching pieces of other nodes' snapshots for this node's ranks.

The ranks restore together and mostly want the same pieces, so the latest ones are kept for them.
"""

import collections
import contextlib
import socket
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

from elaunch.snapshots.messages import Fetch, Fetched
from elaunch.system.channel import Channel
from elaunch.system.helpers import listen


class Peers(Protocol):
    """Each raises ConnectionError if the other agent does not answer in time."""

    def ping(self, node: int) -> None: ...

    def read(self, node: int, file: str, offset: int, size: int) -> bytes | None:
        """Of a snapshot. None if the node does not have the file."""

    def store_backup(self, node: int, attempt: int, step: int, index: bytes, data: bytes) -> bool:
        """Whether it is kept."""


_AT_ONCE = 4
_KEPT = 16  # each is one batch of the reader's, so 4 MiB at most


class PeerReader:
    def __init__(self, path: str, peers: Peers) -> None:
        self._peers, self._pool = peers, ThreadPoolExecutor(_AT_ONCE)
        self._recent: collections.OrderedDict[Fetch, Future[bytes | None]]
        self._recent, self._lock = collections.OrderedDict(), threading.Lock()
        self._clients = 0
        threading.Thread(target=self._accept, args=(listen(path),), daemon=True).start()

    def _accept(self, listener: socket.socket) -> None:
        while True:
            client: Channel[Fetch] = Channel(listener.accept()[0], Fetch)
            with self._lock:
                self._clients += 1
            threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client: Channel[Fetch]) -> None:
        with contextlib.closing(client), contextlib.suppress(EOFError):
            while True:
                client.send(Fetched(self._fetch(client.receive())))
        with self._lock:
            self._clients -= 1
            if not self._clients:
                self._recent.clear()

    def _fetch(self, wanted: Fetch) -> bytes | None:
        with self._lock:
            if (piece := self._recent.get(wanted)) is None:
                piece = self._recent[wanted] = self._pool.submit(
                    self._peers.read, wanted.node, wanted.file, wanted.offset, wanted.size
                )
                if len(self._recent) > _KEPT:
                    self._recent.popitem(last=False)
        try:
            return piece.result()
        except ConnectionError:
            return None
