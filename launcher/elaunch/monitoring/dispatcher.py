"""One launch's monitoring, as its loop sees them. No method but `close` waits for anything."""

import collections
import json
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from elaunch.journal.jsonl import JournalRecord
from elaunch.monitoring import health, live_status, prometheus
from elaunch.monitoring.server import Reply, Server
from elaunch.monitoring.tensorboard import Scalars
from elaunch.monitoring.webhook import Webhook, message_of
from elaunch.protocol import entries
from elaunch.system import network


@dataclass(frozen=True)
class MonitoringConfig:
    listen: network.Endpoint | None = None
    tensorboard: bool | str = False  # a folder for many runs, or True for the run folder
    webhook: str | None = field(default=None, repr=False)


PATIENCE = 3.0  # at the end, for the webhook and the disk together


class Monitoring:
    def __init__(self, wanted: MonitoringConfig, run_dir: Path, backstop: float) -> None:
        """Raises UsageError if the port is taken. `backstop` is timeouts.collective."""
        self._wanted, self._run_dir, self._backstop = wanted, run_dir, backstop
        self._live_status, self._live_status_lock = live_status.LiveStatus(), threading.Lock()
        self._notices: collections.deque[entries.Notice] = collections.deque()
        self._launched = False  # until then the tally is empty, or that of the launch before
        pages = {"/metrics": self._metrics, "/health": self._health}
        self._server = Server(wanted.listen, pages) if wanted.listen else None
        self._webhook = Webhook(wanted.webhook, self._warner()) if wanted.webhook else None
        self._scalars: Scalars | None = None

    def load_journal(self) -> None:
        """Take in the earlier launches' journal, before this one writes to it."""
        if self._server or self._webhook:
            self._live_status = live_status.of_earlier_launches(self._run_dir)

    def observe(self, line: JournalRecord) -> None:
        if self._server or self._webhook:
            with self._live_status_lock:
                self._live_status.apply(line)
        if isinstance(line.entry, entries.Launched):
            self._begin(line.entry)
        if self._scalars:
            self._scalars.observe(line)
        if self._webhook and (message := message_of(line, self._live_status.status)):
            self._webhook.send(message)

    def poll(self) -> Iterator[entries.Notice]:
        """What monitoring have to say. The loop asks at each turn, which shows that it turns."""
        self._live_status.attended = time.time()
        while self._notices:
            yield self._notices.popleft()

    def close(self, patience: float = PATIENCE) -> None:
        deadline = time.monotonic() + patience
        monitoring, self._scalars, self._webhook = (self._scalars, self._webhook), None, None
        for outlet in monitoring:
            if outlet:
                outlet.close(max(0.1, deadline - time.monotonic()))
        server, self._server = self._server, None
        if server:
            server.close()

    def _begin(self, launched: entries.Launched) -> None:
        self._launched = True
        if self._server:
            url = f"http://{self._server.address}"
            self._notices.append(entries.Notice(f"serving {url}/metrics and /health"))
        if folder := self._wanted.tensorboard:
            # By the run's id, so that no other run purges its points or adds to them.
            parent = (
                self._run_dir / "tensorboard" if folder is True else Path(folder, _named(launched))
            )
            self._scalars = Scalars(parent / launched.run_id, self._warner())

    def _warner(self) -> Callable[[str], None]:
        """Passes on the first warning only, from any thread."""
        first = threading.Lock()

        def warn(text: str) -> None:
            if first.acquire(blocking=False):
                self._notices.append(entries.Notice(text, warning=True))

        return warn

    def _metrics(self) -> Reply:
        if not self._launched:  # counters that began at 0 would seem to rise
            return Reply(503, "text/plain", "the run is being taken over\n")
        with self._live_status_lock:
            now = time.time()
            healthy = health.ailment(self._live_status, self._backstop, now) is None
            text = prometheus.exposition(self._live_status, healthy, now)
        return Reply(200, prometheus.CONTENT_TYPE, text)

    def _health(self) -> Reply:
        with self._live_status_lock:
            known = self._live_status if self._launched else live_status.LiveStatus()
            facts = health.as_json(known, self._backstop, time.time())
        return Reply(200 if facts["healthy"] else 503, "application/json", json.dumps(facts) + "\n")


def _named(launched: entries.Launched) -> Path:
    """The run's name, as a path that stays within its parent."""
    return Path(*(part for part in launched.name.split("/") if part != ".."))
