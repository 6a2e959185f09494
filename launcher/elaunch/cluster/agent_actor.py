"""The agent as Ray sees it. Ray calls these methods on several threads."""

import contextlib
import os
import socket
import threading
import time
import traceback
from pathlib import Path
from typing import Any, TypeAlias

from elaunch.agent.agent import Agent
from elaunch.agent.output import LauncherLink
from elaunch.cluster.standalone_host import StandaloneHost
from elaunch.protocol.commands import AgentCommand
from elaunch.protocol.entries import Ended, Notice
from elaunch.protocol.events import AgentEvent, Output
from elaunch.protocol.plan import LaunchPlan, StandaloneConfig
from elaunch.protocol.reliable_link import Envelope, ReliableLink
from elaunch.protocol.text import encodable, format_duration
from elaunch.system import failures, processes, run_folder
from elaunch.system.redaction import redact

FOR_PEERS = "peers"  # the threads that serve other agents, so that these never hold up a report
_PING, _COPY, _READ = 10.0, 5.0, 60.0  # how long a peer may take

FromAgent: TypeAlias = AgentEvent | Output | Notice


class AgentFailed(Exception):
    """The message is the error that ended the agent."""


def name_of(node: int) -> str:
    return f"agent-{node}"


class AgentActor:
    def __init__(self, node: int, plan: LaunchPlan, visit: StandaloneConfig | None) -> None:
        self._changed = threading.Condition()
        self._line: ReliableLink[FromAgent, AgentCommand] = ReliableLink(_now())
        self._death: AgentFailed | None = None
        self._name = f"the agent on {socket.gethostname()}"
        failures.report_failed_threads(self._name, self._warn)
        try:
            self._start(node, plan, visit)
        except Exception as error:
            self._fail(error)

    def _start(self, node: int, plan: LaunchPlan, visit: StandaloneConfig | None) -> None:
        self._launcher = StandaloneHost(plan, visit, self._emit) if visit else LauncherLink(plan)
        processes.raise_file_limit()  # only now: ranks inherit that of a guest's fork server
        plan = self._launcher.plan
        # The head's agent is on the supervisor's machine, so no network can cut it off.
        self._lease = None if not plan.member or plan.member.is_head else plan.nodes.lease
        self._agent = Agent(node, self._launcher, self._emit, _RayPeers(), self._require_lease)
        self._line.last_contact = _now()
        threading.Thread(target=self._run, name="agent", daemon=True).start()
        if self._lease:
            threading.Thread(target=self._watch_lease, name="lease", daemon=True).start()

    def obey(self, envelope: Envelope[AgentCommand]) -> None:
        with self._changed:
            for command in self._line.open(envelope):
                if not self._death:
                    self._agent.submit(command)

    def exchange(self, envelope: Envelope[AgentCommand]) -> Envelope[FromAgent]:
        """Wait for an event, and return all that the supervisor is not known to have."""
        self.obey(envelope)
        with self._changed:
            self._changed.wait_for(lambda: self._line.has_unacknowledged or self._death)
            if self._death and not self._line.has_unacknowledged:
                raise self._death
            return self._line.envelope()

    def close(self, ended: Ended) -> Envelope[FromAgent]:
        self._agent.console.flush()
        self._launcher.close(ended)
        with self._changed:
            return self._line.envelope()

    def ping(self) -> None:
        pass

    def read(self, file: str, offset: int, size: int) -> bytes | None:
        return self._agent.snapshot_server.read(file, offset, size)

    def store_backup(self, attempt: int, step: int, index: bytes, data: bytes) -> bool:
        return self._agent.snapshot_server.backups.add(attempt, step, index, data)

    def _emit(self, event: FromAgent) -> None:
        with self._changed:
            self._line.put(event, _now())
            self._changed.notify_all()

    def _run(self) -> None:
        try:
            self._agent.run()
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        text = f"{self._name} failed: {failures.describe_error(error)}"
        launcher = getattr(self, "_launcher", None)
        if isinstance(launcher, StandaloneHost) and isinstance(error, ConnectionError):
            # No launcher is there to show why the fork server died.
            log = Path(launcher.plan.run.dir, run_folder.LAUNCHER_LOG)
            text = "\n  ".join([text, *failures.last_lines(log)])
        self._warn(text)
        if hasattr(self, "_agent"):  # otherwise this ends the run, and is shown whole
            text += "\n" + redact(encodable("".join(traceback.format_exception(error))))
        with self._changed:
            self._death = AgentFailed(text)
            self._changed.notify_all()

    def _warn(self, text: str) -> None:
        """On the head's console, and on this node's own if it has another."""
        self._emit(Notice(text, warning=True))
        with contextlib.suppress(AttributeError, OSError):  # the link may be what failed
            self._launcher.show(Notice(text, warning=True))

    def _watch_lease(self) -> None:
        assert self._lease
        while True:
            self._require_lease()
            time.sleep(max(0.01, self._line.last_contact + self._lease - _now()))

    def _require_lease(self) -> None:
        """The fork server kills the ranks of an agent that is gone, and the scribe dies with it."""
        if self._lease and _now() - self._line.last_contact > self._lease:
            try:
                waited = format_duration(self._lease)
                text = f"out of touch with the head for {waited}, so this node's ranks are stopped"
                self._launcher.resign(Notice(text, warning=True))
            finally:
                os._exit(1)


class _RayPeers:
    def __init__(self) -> None:
        self._handles: dict[int, Any] = {}

    def ping(self, node: int) -> None:
        self._call(node, "ping", _PING)

    def read(self, node: int, file: str, offset: int, size: int) -> bytes | None:
        data: bytes | None = self._call(node, "read", _READ, file, offset, size)
        return data

    def store_backup(self, node: int, attempt: int, step: int, index: bytes, data: bytes) -> bool:
        return bool(self._call(node, "store_backup", _COPY, attempt, step, index, data))

    def _call(self, node: int, method: str, timeout: float, *arguments: object) -> Any:
        import ray

        try:
            if node not in self._handles:
                self._handles[node] = ray.get_actor(name_of(node))
            call = getattr(self._handles[node], method).options(concurrency_group=FOR_PEERS)
            return ray.get(call.remote(*arguments), timeout=timeout)
        except (ray.exceptions.RayError, ValueError) as error:
            raise ConnectionError(str(error)) from None


def _now() -> float:
    """A lease runs out while its machine is suspended, too."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)
