"""Tolerating a store outage for up to `checkpoint.max_outage`."""

import time

from elaunch.checkpoint.errors import StorageError
from elaunch.checkpoint.group import Group
from elaunch.protocol.text import format_duration
from elaunch.worker.link import AgentLink, mark_fatal

RETRY_PAUSE = 2.0
_BACKOFF_FACTOR = 5  # after a failed save, train this many times as long before trying again


class StoreOutage:
    """All ranks make the same calls, and decide by the leader's clock."""

    def __init__(self, limit: float, group: Group, link: AgentLink) -> None:
        self._limit, self._group, self._link = limit, group, link
        self._since: float | None = None
        self._backoff_until = 0.0

    @property
    def is_active(self) -> bool:
        return self._since is not None

    def is_backing_off(self) -> bool:
        """Whether it is too soon to try an optional save."""
        return self.is_active and self._group.lead(
            lambda: time.monotonic() < self._backoff_until, bool
        )

    def record_failure(self, what: str, error: Exception, started: float, retrying: bool) -> None:
        """Record a failed try that began at `started`. Raises StorageError after the limit."""
        now, is_first = time.monotonic(), self._since is None
        since = self._since = started if self._since is None else self._since
        self._backoff_until = now + _BACKOFF_FACTOR * (now - started)
        if self._group.lead(lambda: now - since > self._limit, bool):
            final = StorageError(
                f"the store has been failing for {format_duration(self._limit)} "
                f"(checkpoint.max_outage): {error}"
            )
            mark_fatal(final)
            raise final from None
        if self._group.leads and (is_first or not retrying):
            outlook = "trying again" if retrying else "training goes on"
            self._link.log(f"{what}: {error}; {outlook}", warning=True)

    def end(self) -> None:
        self._since = None
