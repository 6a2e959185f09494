"""What the run has shown of its accelerators, and what later attempts are held to.

- A framework that has used an accelerator on every node must find one in all later attempts.
- A rank with no GPU of its own is bad usage only if no node has ever had one for each rank.
"""

import collections
from dataclasses import replace

from elaunch.policy.attempt import Attempt
from elaunch.policy.diagnosis.diagnosis import Diagnosis
from elaunch.protocol import events
from elaunch.protocol.exit_codes import BAD_INPUT


class DeviceUse:
    def __init__(self, workers_per_node: int) -> None:
        self.frameworks: tuple[str, ...] = ()  # those that have run on accelerators
        self._per_node = workers_per_node
        self._most_counted = 0  # the devices of a node, by its driver
        self._last_rank_had_one = False  # of a node's ranks
        self._needs_one_each = False
        self._attempt: int | None = None
        self._nodes: dict[str, set[int]] = collections.defaultdict(set)  # by framework

    @property
    def needed(self) -> int:
        """How many devices a node must show. None, if the agents cannot count them anywhere."""
        needed = self._per_node if self._needs_one_each else int(bool(self.frameworks))
        return min(needed, self._most_counted)

    def hear_ready(self, ready: events.NodeReady) -> None:
        self._most_counted = max(self._most_counted, ready.member.devices)

    def hear_accelerated(self, attempt: Attempt, rank: int, framework: str) -> None:
        if self._attempt != attempt.number:
            self._attempt = attempt.number
            self._nodes.clear()
        self._last_rank_had_one |= rank % self._per_node == self._per_node - 1
        self._nodes[framework].add(attempt.node_of(rank))
        if len(self._nodes[framework]) == len(attempt.hosts) and framework not in self.frameworks:
            self.frameworks += (framework,)

    def reconsider(self, attempt: Attempt, case: Diagnosis) -> Diagnosis:
        """A rank cannot tell a node that has lost a GPU from a job that asks for too many."""
        if (case.kind, case.exit_code) != ("device", BAD_INPUT):
            return case
        if not (self._last_rank_had_one or self._most_counted >= self._per_node):
            return replace(case, kind="crash")
        self._needs_one_each = True
        return replace(
            case,
            summary=f"{attempt.who(case.culprits)} has no GPU, though the job has had one for it",
            details=(case.summary, *case.details),
            exit_code=None,
        )
