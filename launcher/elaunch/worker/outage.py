"""Riding out a store that fails, for as long as `checkpoint.max_outage` allows."""

import time

from elaunch.checkpoint.errors import StorageError
from elaunch.checkpoint.group import Group
from elaunch.protocol.text import format_duration
from elaunch.worker.link import AgentLink, mark_fatal

RETRY_PAUSE = 2.0
_REST_FACTOR = 5  # after a failed save, train this many times as long before trying again


class StoreOutage:
    """All ranks make the same calls, and go by the leader's clock."""

    def __init__(self, limit: float, group: Group, link: AgentLink) -> None:
        self._limit, self._group, self._link = limit, group, link
        self._since: float | None = None
        self._rest_until = 0.0

    @property
    def is_on(self) -> bool:
        return self._since is not None

    def is_resting(self) -> bool:
        """Whether it is too soon to try a save that can be done without."""
        return self.is_on and self._group.lead(lambda: time.monotonic() < self._rest_until, bool)

    def note_failure(self, what: str, error: Exception, started: float, retrying: bool) -> None:
        """Of a try that began at `started`. Raises StorageError once the limit has passed."""
        now, is_first = time.monotonic(), self._since is None
        since = self._since = started if self._since is None else self._since
        self._rest_until = now + _REST_FACTOR * (now - started)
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
