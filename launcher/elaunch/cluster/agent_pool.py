"""The agents as Ray actors: commands go out to them, and their events come back."""

import functools
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any

import ray

from elaunch.cluster.agent_actor import FOR_PEERS, AgentActor, AgentFailed, FromAgent, name_of
from elaunch.protocol.commands import AgentCommand
from elaunch.protocol.entries import Ended, Notice
from elaunch.protocol.events import NodeLost
from elaunch.protocol.plan import LaunchPlan, StandaloneConfig
from elaunch.protocol.reliable_link import Envelope, ReliableLink
from elaunch.system.redaction import quote

_CLOSE_TIMEOUT, _CLOSE_TIMEOUT_AFAR = 30.0, 5.0
_CALL_AGAIN = 0.5
_THREADS = 4
_LONGEST_LINE = 1000


@dataclass
class _Agent:
    actor: Any
    line: ReliableLink[AgentCommand, FromAgent] = field(default_factory=ReliableLink)
    has_answered: bool = False


class AgentPool:
    """Any thread may call its methods, and Ray's own call `tell`."""

    def __init__(self, tell: Callable[[FromAgent | NodeLost], None]) -> None:
        self._tell = tell
        threads: dict[str, Any] = {"concurrency_groups": {FOR_PEERS: _THREADS}}
        self._actor_class: Any = ray.remote(**threads)(AgentActor)
        self._agents: dict[int, _Agent] = {}
        # A new agent is a new node, so nothing that a lost one still says can be mistaken for it.
        self._node_ids = itertools.count()
        self._lock = threading.Lock()

    def add_agent(self, plan: LaunchPlan, visit: StandaloneConfig | None, **options: Any) -> int:
        node = next(self._node_ids)
        placed = self._actor_class.options(name=name_of(node), max_concurrency=_THREADS, **options)
        self._agents[node] = _Agent(placed.remote(node, plan, visit))
        self._call(node)
        return node

    def remove(self, node: int) -> None:
        if agent := self._agents.pop(node, None):
            ray.kill(agent.actor)

    def dismiss(self, node: int, ended: Ended) -> None:
        if agent := self._agents.pop(node, None):
            reply = agent.actor.close.remote(ended).future()
            reply.add_done_callback(functools.partial(self._open_last, agent))
            _after(_CLOSE_TIMEOUT_AFAR, lambda: ray.kill(agent.actor))

    def send(self, node: int, command: AgentCommand) -> None:
        if agent := self._agents.get(node):
            with self._lock:
                agent.line.put(command)
                envelope = agent.line.envelope()
            agent.actor.obey.remote(envelope)

    def send_to_all(self, command: AgentCommand, but: int | None) -> None:
        for node, agent in self._agents.copy().items():
            if node != but and agent.has_answered:
                self.send(node, command)

    def close(self, ended: Ended, own: int | None) -> None:
        """Wait until the agents have passed on their ranks' output, and the news."""
        agents, self._agents = self._agents, {}
        closing = {
            node: agent.actor.close.remote(ended)
            for node, agent in agents.items()
            if agent.has_answered
        }
        if own in closing:
            ray.wait([closing[own]], timeout=_CLOSE_TIMEOUT)
        replies = {node: reply.future() for node, reply in closing.items()}
        wait(replies.values(), _CLOSE_TIMEOUT_AFAR)
        for node, reply in replies.items():
            if reply.done():
                self._open_last(agents[node], reply)

    def _open_last(self, agent: _Agent, reply: Future[Envelope[FromAgent]]) -> None:
        if not reply.exception():
            self._open(agent, reply.result())

    def _open(self, agent: _Agent, envelope: Envelope[FromAgent]) -> None:
        with self._lock:
            for event in agent.line.open(envelope):
                self._tell(event)

    def _call(self, node: int) -> None:
        if agent := self._agents.get(node):
            with self._lock:
                envelope = agent.line.envelope()
            reply = agent.actor.exchange.remote(envelope).future()
            reply.add_done_callback(functools.partial(self._heard, node, agent))

    def _heard(self, node: int, agent: _Agent, reply: Future[Envelope[FromAgent]]) -> None:
        error = reply.exception()
        if error is None:
            agent.has_answered = True
            self._open(agent, reply.result())
            self._call(node)
        elif isinstance(error, ray.exceptions.ActorUnavailableError):
            # Its ranks may be alive and well, so only its silence can tell.
            _after(_CALL_AGAIN, lambda: self._call(node))
        elif node in self._agents:
            self._lose(node, agent, error)

    def _lose(self, node: int, agent: _Agent, error: BaseException) -> None:
        if isinstance(failure := getattr(error, "cause", None), AgentFailed):
            self._tell(NodeLost(node, str(failure)))  # it has sent its own notice
            return
        lines = [quote(line, _LONGEST_LINE) for line in str(error).strip().splitlines()]
        if not agent.has_answered or isinstance(error, ray.exceptions.RayTaskError):
            self._tell(Notice("\n  ".join(["an agent failed:", *lines[-3:]]), warning=True))
        self._tell(NodeLost(node, "\n".join(["its agent died", *lines[-12:]])))


def _after(seconds: float, call: Callable[[], object]) -> None:
    timer = threading.Timer(seconds, call)
    timer.daemon = True
    timer.start()
