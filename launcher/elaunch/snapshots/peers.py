"""Sharing snapshots between nodes: backups, and reading another node's snapshot."""

import collections
import contextlib
import os
import socket
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

from elaunch.snapshots import image
from elaunch.snapshots.messages import Fetch, Fetched
from elaunch.system.channel import Channel
from elaunch.system.helper_processes import listen
from elaunch.system.memory import memfd_create

MAX_BACKUP_SIZE = 16 << 20
_PARALLEL_READS = 4
_CACHED_READS = 16  # each is one batch of the checkpoint reader, so 4 MiB at most


class Peers(Protocol):
    """Calls to other agents. Each raises ConnectionError if the agent does not answer in time."""

    def ping(self, node: int) -> None: ...

    def read(self, node: int, file: str, offset: int, size: int) -> bytes | None:
        """Read from the node's snapshot. Return None if the node does not have the file."""

    def store_backup(
        self,
        node: int,
        attempt: int,
        step: int,
        sender_steps: tuple[int, ...],
        index: bytes,
        data: bytes,
    ) -> bool:
        """Return whether the node keeps the backup. See `BackupTable.add`."""


class Backup:
    """An image of the state that only another node has, such as RNG state and small shards."""

    def __init__(self, index: bytes, data: bytes) -> None:
        self.index_size = len(index)
        self._file = open(memfd_create("elaunch-copy"), "r+b", buffering=0)  # noqa: SIM115
        os.pwrite(self.fileno(), index, 0)
        os.pwrite(self.fileno(), data, image.BACKUP_DATA_OFFSET)
        self.opened: image.OpenImage | None = image.open_image(self.fileno(), self.index_size)

    def fileno(self) -> int:
        return self._file.fileno()

    def __del__(self) -> None:
        self._file.close()


class PeerReader:
    """Fetches pieces of other nodes' snapshots for this node's ranks.

    The ranks restore together and mostly need the same pieces, so the latest pieces are cached.
    """

    def __init__(self, path: str, peers: Peers) -> None:
        self._peers, self._pool = peers, ThreadPoolExecutor(_PARALLEL_READS)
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
                if len(self._recent) > _CACHED_READS:
                    self._recent.popitem(last=False)
        try:
            return piece.result()
        except ConnectionError:
            return None
