"""A small HTTP server. Each client has a thread, so one that stalls holds nobody up."""

import contextlib
import http.server
import socket
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from elaunch.protocol.errors import UsageError
from elaunch.system import network

MOST_CLIENTS = 32  # the launcher's select() takes no descriptor above 1023


class Reply(NamedTuple):
    code: int
    content_type: str
    text: str


class Server:
    def __init__(self, wanted: network.Endpoint, pages: Mapping[str, Callable[[], Reply]]) -> None:
        self._listener = _listen(wanted)
        self.address = network.Endpoint(*self._listener.getsockname()[:2])
        self._pages = pages
        self._clients: list[socket.socket] = []  # the oldest first
        self._clients_lock = threading.Lock()
        # However many ask, the launcher's loop competes with one of them.
        self._one_at_a_time = threading.Lock()
        self._closed = threading.Event()
        self._accepting = threading.Thread(target=self._accept, name="listener", daemon=True)
        self._accepting.start()

    def close(self) -> None:
        self._closed.set()
        _hang_up(self._listener)
        self._accepting.join(1.0)  # it holds the port, which a sweep's next trial wants
        self._listener.close()
        with self._clients_lock:
            for client in self._clients:
                _hang_up(client)

    def reply(self, path: str) -> Reply:
        if not (page := self._pages.get(path.partition("?")[0])):
            return Reply(404, "text/plain", f"see {' and '.join(self._pages)}\n")
        with self._one_at_a_time:
            return page()

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                client, address = self._listener.accept()
            except OSError:
                self._closed.wait(0.1)
                continue
            with self._clients_lock:
                if len(self._clients) >= MOST_CLIENTS:
                    _hang_up(self._clients.pop(0))
                self._clients.append(client)
            threading.Thread(target=self._serve, args=(client, address), daemon=True).start()

    def _serve(self, client: socket.socket, address: Any) -> None:
        try:
            with contextlib.suppress(OSError):
                _Handler(client, address, self)  # type: ignore[arg-type]
        finally:
            with self._clients_lock, client:
                if client in self._clients:
                    self._clients.remove(client)


class _Handler(http.server.BaseHTTPRequestHandler):
    server: Server  # type: ignore[assignment]
    timeout = 10.0

    def do_GET(self) -> None:
        reply = self.server.reply(self.path)
        body = reply.text.encode()
        self.send_response(reply.code)
        self.send_header("Content-Type", reply.content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self) -> None:
        self.do_GET()

    def version_string(self) -> str:
        return "elaunch"

    def log_message(self, format: str, *args: Any) -> None:
        """The console is the run's."""


def _listen(wanted: network.Endpoint) -> socket.socket:
    try:
        host = network.resolve(wanted.host)
        return socket.create_server((host, wanted.port), family=network.family_of(host))
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (")[0].lower()
        raise UsageError(
            f"cannot listen on {wanted}: {reason}. Choose another port or host in monitor.listen; "
            "0 takes a free port"
        ) from None


def _hang_up(connection: socket.socket) -> None:
    """Unlike closing, this wakes the thread that waits on it."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
