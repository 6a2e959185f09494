"""What the policy has to say: commands for the nodes, and entries for the journal."""

from dataclasses import dataclass
from typing import TypeAlias

from elaunch.entries import Entry, Notice
from elaunch.events import AgentCommand, Stacks
from elaunch.supervisor.policy.attempt import Attempt


@dataclass(frozen=True)
class Send:
    node: int
    command: AgentCommand


@dataclass(frozen=True)
class Replace:
    """Make sure that a lost node's agent is dead, and start another."""

    node: int


Output: TypeAlias = Send | Replace | Stacks | Entry


class Outbox:
    def __init__(self) -> None:
        self.lost: set[int] = set()  # nodes, to which nothing more is sent
        self._outputs: list[Output] = []
        self._warned: set[str] = set()

    def add(self, *outputs: Output) -> None:
        self._outputs += outputs

    def send_to_all(self, attempt: Attempt, command: AgentCommand | None) -> None:
        if command:
            self.add(*(Send(node, command) for node in attempt.hosts if node not in self.lost))

    def warn_once(self, text: str | None) -> None:
        if text and text not in self._warned:
            self._warned.add(text)
            self.add(Notice(text, warning=True))

    def take(self) -> list[Output]:
        outputs, self._outputs = self._outputs, []
        return outputs
