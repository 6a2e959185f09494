"""Notices when the code differs between two attempts, or between the nodes of one."""

from elaunch.policy.attempt import Attempt
from elaunch.policy.outbox import Outbox
from elaunch.protocol import entries


class CodeVersions:
    def __init__(self, earlier: dict[str, str], out: Outbox) -> None:
        self._known, self._out = dict(earlier), out  # the latest digest of each file
        self._attempt: int | None = None
        self._first_nodes: dict[str, int] = {}  # the first to report each file in that attempt
        self._has_warned = False

    def on_report(self, attempt: Attempt, node: int, files: dict[str, str]) -> None:
        if attempt.number != self._attempt:
            self._attempt, self._first_nodes, self._has_warned = attempt.number, {}, False
        news: dict[str, str] = {}
        for path, digest in files.items():
            first = self._first_nodes.setdefault(path, node)
            if self._known.get(path) == digest:
                continue
            if first == node:
                news[path] = digest
            elif not self._has_warned:
                self._has_warned = True
                self._out.warn_once(
                    f"in attempt {attempt.number}, {path} differs between {attempt.hosts[first]} "
                    f"and {attempt.hosts[node]}; copy the code to every node"
                )
        if news:
            changed = tuple(sorted(news.keys() & self._known.keys()))
            self._known |= news
            self._out.add(entries.CodeLoaded(attempt.number, news, changed))
