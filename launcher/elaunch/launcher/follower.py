"""The launcher of a node that joins a head, and joins again whenever it has lost touch.

It keeps no journal and takes no lock, so its run folder may be the head's or its own.
"""

import contextlib
import signal
import socket
import time
from pathlib import Path

import msgspec
from msgspec.structs import replace

from elaunch.checkpoint import fencing
from elaunch.checkpoint.errors import CheckpointError, StorageError
from elaunch.checkpoint.fencing import unshared_reason
from elaunch.checkpoint.storage import open_folder
from elaunch.cluster import embedded
from elaunch.config.experiment import SettingDifference, differences
from elaunch.launcher import resume, roles, token
from elaunch.launcher.children import Children
from elaunch.launcher.context import LauncherContext, LaunchOver
from elaunch.launcher.placement import JoinSettings
from elaunch.protocol.entries import Ended, Entry, Notice
from elaunch.protocol.errors import UsageError
from elaunch.protocol.events import Output, Signalled
from elaunch.protocol.exit_codes import PREEMPTED, ending
from elaunch.protocol.joining import HeadEndRecord, JobSpec, JoinPostponed, JoinRefused
from elaunch.protocol.plan import LaunchPlan, NodeIdentity
from elaunch.system import network
from elaunch.system.channel import Channel
from elaunch.system.failures import ray_errors

_ADMISSION = 180.0  # from reaching the head to having an agent
_FALSE_START = 5.0  # an agent that is gone again this soon has not joined
_LOOK_INTERVAL = 2.0  # at the head until then, and at the store once it is lost
_AFTER_GRACE = 5.0  # for the head's word, once a preemption's grace is used up


def follow(context: LauncherContext, meeting: JoinSettings) -> None:
    """Raises Over with the job's end, or this node's. Returns if the endpoint becomes its own."""
    context.listen()
    log = context.open_log()
    own = context.plan(run_id="", generation=0, first_attempt=0)
    children = Children(own, context.request, log)
    for text in context.request.notices:
        context.display.show(Notice(text))
    try:
        _Follower(context, meeting, own, children).run()
    finally:
        children.end()


class _Follower:
    def __init__(
        self, context: LauncherContext, meeting: JoinSettings, own: LaunchPlan, children: Children
    ) -> None:
        self._context, self._meeting = context, meeting
        self._own, self._children = own, children
        self._generation: int | None = None  # of the head that it was last with
        self._is_released = False  # by a head that has gone with a word
        self._has_foreseen = False
        self._alone_since = self._looked = time.monotonic()

    def run(self) -> None:
        context, meeting, endpoint = self._context, self._meeting, self._meeting.endpoint
        may_lead = meeting.rank is None and not roles.owns_endpoint(meeting)
        while True:
            try:
                head, route = network.reach(endpoint)
                trouble = self._join(head, meeting.address or route)
            except network.HostUnreachable as error:
                trouble = str(error)
                self._foresee_refusal()
                if may_lead and self._generation is None:
                    if roles.owns_endpoint(meeting):  # its name was that of the head before it
                        return
                    trouble += " (if this node is to be the head, give it nodes.rank=0)"
            except StorageError as error:
                trouble = f"this node cannot use checkpoint.url: {error}"
            if context.stopping:
                raise context.stopped_at_once(context.stopping)
            self._end_if_the_job_has()
            if trouble:
                has_run = self._generation is not None
                context.idle(f"the head at {endpoint}: {trouble}", self._alone_since, has_run)

    def _foresee_refusal(self) -> None:
        """A head that finds another experiment in the store never opens its port to say so."""
        request, is_new = self._context.request, self._generation is None
        if is_new and self._meeting.strict and request.needs_store and not self._has_foreseen:
            self._has_foreseen = True
            resume.refuse_another_experiment(request)

    def _join(self, head: network.Endpoint, address: str) -> str | None:
        """Returns why that came to nothing, or None once the node's agent has come and gone."""
        node_dir, children = self._own.node_dir, self._children
        variables = embedded.environment(
            Path(node_dir), token.of_cluster(create=False), alone=False
        )
        words, incoming = [str(head), node_dir], JobSpec | JoinRefused | JoinPostponed
        ray = children.start_ray("elaunch.cluster.join", words, variables, incoming)
        try:
            if trouble := self._await_agent(ray, head, address):
                return trouble
            joined, self._is_released = time.monotonic(), False
            self._serve_agent()
            for line in ray_errors(node_dir):
                self._context.display.show(Notice(line, warning=True))
            if time.monotonic() - joined < _FALSE_START and not self._is_released:
                return "this node's agent died as it started; the head's console says why"
            self._alone_since = time.monotonic()
            return None
        finally:
            children.end_ray()
            ray.close()
            self._hear(children.hear_agents([]))

    def _await_agent(
        self,
        ray: Channel[JobSpec | JoinRefused | JoinPostponed],
        head: network.Endpoint,
        address: str,
    ) -> str | None:
        context, children = self._context, self._children
        began = looked = time.monotonic()
        arrivals = children.arrivals
        while children.arrivals == arrivals:
            ready, signals = context.wait([ray, *children.sources()])
            if signals:
                raise context.stopped_at_once(signals[0])
            for answer in ray.available():
                if isinstance(answer, JoinRefused):
                    raise UsageError(answer.text)
                if isinstance(answer, JoinPostponed):
                    return "\n  ".join([answer.reason, *ray_errors(self._own.node_dir)])
                ray.send(self._plan_for(answer, address))
            self._hear(children.hear_agents(ready))
            self._look_after_children()
            if ray.closed:
                return f"Ray died on this node{children.last_errors()}"
            if time.monotonic() - began > _ADMISSION:
                hint = "see the head's console, and firewalls"
                return f"no agent has started at {address}; {hint}{children.last_errors()}"
            if time.monotonic() - looked > _LOOK_INTERVAL:
                looked = time.monotonic()
                network.reach(head)
        context.display.show(Notice(f"joined the head at {self._meeting.endpoint} as {address}"))
        return None

    def _serve_agent(self) -> None:
        context, children, leave_by = self._context, self._children, None
        while children.agents and not self._is_released:
            ready, signals = context.wait(children.sources())
            for number in signals:
                if notice := context.begin_to_stop(number):
                    context.display.show(notice)
                    leave_by = time.monotonic() + self._own.run.timeouts.shutdown + _AFTER_GRACE
                    for agent in children.agents:
                        agent.send(Signalled(number))
            self._hear(children.hear_agents(ready))
            self._look_after_children()
            if leave_by and time.monotonic() > leave_by:
                return

    def _hear(self, messages: list[Output | Entry]) -> None:
        display = self._context.display
        for message in messages:
            if isinstance(message, Output):
                display.relay(message)
            elif isinstance(message, Ended):
                self._hear_of_end(message)
            elif isinstance(message, Notice) or not self._meeting.shares_console:
                display.show(message)

    def _hear_of_end(self, ended: Ended) -> None:
        context = self._context
        if self._meeting.rejoin and ended.exit_code == PREEMPTED and not context.stopping:
            self._is_released = True
            context.display.show(Notice("the job has stopped, and this node waits for it to go on"))
        elif context.stopping == signal.SIGINT and ended.state == "preempted":
            raise LaunchOver(ending("interrupted", ended.reason))
        else:
            raise LaunchOver(ended)

    def _look_after_children(self) -> None:
        for notice in self._children.continue_stopped():
            self._context.display.show(notice)
        if not self._children.revive_fork_server():
            raise LaunchOver(ending("failed", self._children.obituary("the fork server")))

    def _plan_for(self, job_spec: JobSpec, address: str) -> LaunchPlan:
        """What must be the same on all nodes is the head's."""
        request, own, theirs = self._context.request, self._own, job_spec.run
        _require_same("job", differences(job_spec.fixed, request.fixed, {}), "")
        if self._meeting.strict:
            hint = ", or set nodes.strict=false if they differ on purpose"
            found = differences(job_spec.experiment, request.experiment, request.defaults)
            _require_same("experiment", found, hint)
        ours = own.checkpoint
        checkpoint = replace(theirs.checkpoint, url=ours.url, start_from=ours.start_from)
        # Snapshots are taken on all nodes or on none, but each node may have its own budget.
        both_take_snapshots = 0 not in (own.snapshot.memory, theirs.snapshot.memory)
        unshared = unshared_reason(ours.url, theirs.generation, job_spec.claim)
        self._generation = theirs.generation
        run = replace(
            theirs,
            dir=own.run.dir,
            head_dir=theirs.dir,
            launcher_pid=own.run.launcher_pid,
            signals=own.run.signals,
            checkpoint=checkpoint,
            snapshot=own.snapshot if both_take_snapshots else theirs.snapshot,
            unshared=unshared,
        )
        name = f"{socket.gethostname()} {self._meeting.rank}"
        member = NodeIdentity(name, self._meeting.rank, is_head=False, unshared=unshared)
        return replace(own, run=run, nodes=job_spec.nodes, member=member, address=address)

    def _end_if_the_job_has(self) -> None:
        if time.monotonic() - self._looked < _LOOK_INTERVAL:
            return
        self._looked = time.monotonic()
        with contextlib.suppress(CheckpointError, msgspec.DecodeError):
            if word := fencing.read_end_record(open_folder(self._own.run.checkpoint.url)):
                left = msgspec.json.decode(word, type=HeadEndRecord)
                # A node that came too late knows no generation.
                if left.generation == self._generation or left.time > self._own.run.launched:
                    raise LaunchOver(left.ended)


def _require_same(what: str, found: list[SettingDifference], hint: str) -> None:
    if lines := [f"\n  {each.key}: {each.ours} here, {each.theirs} on the head" for each in found]:
        raise UsageError(
            f"the head runs another {what}:{''.join(lines)}\n"
            f"Run the same command on every node, or give this job its own port{hint}."
        )
