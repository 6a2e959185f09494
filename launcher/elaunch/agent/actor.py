"""The agent as Ray sees it. Ray calls these methods on several threads."""

import queue
import threading

from elaunch.agent.agent import Agent
from elaunch.events import AgentCommand, AgentEvent
from elaunch.plan import Plan


class AgentActor:
    def __init__(self, node: int, plan: Plan) -> None:
        self._outbox: queue.SimpleQueue[AgentEvent | Exception] = queue.SimpleQueue()
        self._agent = Agent(node, plan, self._outbox.put)
        self._early: dict[int, AgentCommand] = {}
        self._next = 0
        self._ordering = threading.Lock()
        threading.Thread(target=self._run, name="agent", daemon=True).start()

    def obey(self, number: int, command: AgentCommand) -> None:
        """Calls can overtake each other, so commands are numbered."""
        with self._ordering:
            self._early[number] = command
            while self._next in self._early:
                self._agent.submit(self._early.pop(self._next))
                self._next += 1

    def events(self) -> list[AgentEvent]:
        """Wait for an event and return all that there are."""
        events: list[AgentEvent] = []
        while not events or not self._outbox.empty():
            event = self._outbox.get()
            if isinstance(event, Exception):
                raise event
            events.append(event)
        return events

    def close(self) -> None:
        self._agent.console.flush()

    def _run(self) -> None:
        try:
            self._agent.run()
        except Exception as error:
            self._outbox.put(error)
