"""The agents as Ray actors: commands go out to them, and their events come back on one queue."""

import functools
import itertools
import queue
from concurrent.futures import Future
from typing import Any

import ray

from elaunch.agent.actor import AgentActor
from elaunch.events import AgentCommand, Event, NodeLost
from elaunch.plan import Plan

_CLOSE_TIMEOUT = 30.0


class Cluster:
    def __init__(self, plan: Plan, inbox: queue.SimpleQueue[Event]) -> None:
        self._plan, self._inbox = plan, inbox
        self._actor_class: Any = ray.remote(AgentActor).options(num_cpus=0, max_concurrency=4)
        self._agents: dict[int, tuple[Any, itertools.count[int]]] = {}
        # A new agent is a new node, so nothing that a lost one still says can be mistaken for it.
        self._node_ids = itertools.count()

    def add_agent(self) -> None:
        node = next(self._node_ids)
        actor = self._actor_class.remote(node, self._plan)
        self._agents[node] = actor, itertools.count()
        self._listen(node, actor)

    def replace(self, node: int) -> None:
        actor, _ = self._agents.pop(node)
        ray.kill(actor)
        self.add_agent()

    def send(self, node: int, command: AgentCommand) -> None:
        actor, numbers = self._agents[node]
        actor.obey.remote(next(numbers), command)

    def close(self) -> None:
        """Wait until the agents have passed on all of their ranks' output."""
        closing = [actor.close.remote() for actor, _ in self._agents.values()]
        ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_TIMEOUT)

    def _listen(self, node: int, actor: Any) -> None:
        actor.events.remote().future().add_done_callback(
            functools.partial(self._heard, node, actor)
        )

    def _heard(self, node: int, actor: Any, reply: Future[list[Event]]) -> None:
        if error := reply.exception():
            lines = str(error).strip().splitlines()
            self._inbox.put(NodeLost(node, "\n".join(["its agent died", *lines[-12:]])))
            return
        for event in reply.result():
            self._inbox.put(event)
        self._listen(node, actor)
