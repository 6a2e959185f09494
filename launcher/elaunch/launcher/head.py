"""The launcher of the only node, or of the head: from taking the run folder to the last entry."""

import contextlib
import os
import secrets
import socket
import time
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

import msgspec
from msgspec.structs import replace

import elaunch
from elaunch import entries, journal, run_folder
from elaunch.channel import Channel
from elaunch.checkpoint import claims
from elaunch.checkpoint.errors import CheckpointError
from elaunch.checkpoint.storage import open_folder
from elaunch.entries import Ended, Entry
from elaunch.events import Output, Signalled, Stacks
from elaunch.exits import BAD_INPUT, GAVE_UP, PREEMPTED, ending
from elaunch.helpers import listen
from elaunch.joining import Brief, Charter, Ending, Refusal
from elaunch.launcher import resume
from elaunch.launcher.children import Children
from elaunch.launcher.control import Control
from elaunch.launcher.recorder import Recorder
from elaunch.launcher.roles import Post
from elaunch.launcher.station import Over, Station
from elaunch.outlets.hub import Outlets
from elaunch.plan import LOOPBACK, Member, Plan, Visit
from elaunch.redaction import redact
from elaunch.supervisor import embedded
from elaunch.text import encodable

_FromSupervisor: TypeAlias = Entry | Stacks | Output | Refusal

_PATIENT_CLOSE, _HURRIED_CLOSE = 10.0, 2.0  # for the last lines to go out; a signal leaves less


def lead(station: Station, post: Post | None) -> Ended:
    """`post` is where other nodes may join. The end has been shown by the time this returns."""
    request = station.request
    with contextlib.ExitStack() as holding:
        holding.callback(os.close, resume.lock_run_dir(request.run_dir))
        # Before the takeover, so that a busy port changes nothing.
        outlets = Outlets(request.outlets, request.run_dir, request.timeouts.collective)
        holding.callback(outlets.close)
        takeover = _take_over_when_possible(station)
        outlets.recall()
        head = _Head(station, takeover, post, outlets)
        holding.callback(head.close)
        return head.run()


def _take_over_when_possible(station: Station) -> resume.Takeover:
    """A scheduler may start a job again during an outage, and would take a refusal for final."""
    since = None
    while True:
        try:
            return resume.take_over(station.request)
        except resume.StoreDown as down:
            if since is None:
                since, text = time.monotonic(), f"waiting for the store: {down}"
                station.display.show(entries.Notice(text, warning=True))
            if time.monotonic() - since > station.request.checkpoints.max_outage:
                raise
        if came := station.wait([])[1]:
            raise station.stopped_at_once(came[0])


class _Head:
    def __init__(
        self, station: Station, takeover: resume.Takeover, post: Post | None, outlets: Outlets
    ) -> None:
        self._station, self._takeover, self._post = station, takeover, post
        self._request, self._display, request = station.request, station.display, station.request
        self._outlets, self._log = outlets, station.open_log()
        try:
            (request.run_dir / run_folder.CONFIG).write_text(request.config_yaml, "utf-8")
            self._recorder = Recorder(request, self._warn)
        except OSError as error:
            raise resume.unwritable(request.run_dir, error) from None
        self._has_attempt = False

    def close(self) -> None:
        self._outlets.close()
        self._attend_outlets()
        self._recorder.close(_HURRIED_CLOSE if self._station.stopping else _PATIENT_CLOSE)

    def run(self) -> Ended:
        self._station.listen()
        brief = self._brief()
        plan = brief.plan
        self._announce(plan)
        with listen(plan.control_socket) as requests:
            children = Children(plan, self._request, self._log)
            try:
                module, variables = "elaunch.supervisor.main", self._ray_environment(plan)
                supervisor = children.start_ray(module, [], variables, _FromSupervisor)
                supervisor.send(brief)
                self._serve(children, supervisor, Control(requests))
            except Over as over:
                ended = over.ended
            finally:
                children.end()
        self._relay(children.hear_agents([]))
        self._record(ended)
        if self._post and ended.exit_code != PREEMPTED:
            self._leave_word(plan, ended)
        if self._request.resume == "never" and ended.state != "finished":
            self._record(entries.Notice("to resume, leave out run.resume=never: it starts over"))
        return ended

    def _brief(self) -> Brief:
        request, takeover, post = self._request, self._takeover, self._post
        plan = self._station.plan(takeover.run_id, takeover.generation, takeover.first_attempt)
        if request.cluster:
            folder = None if request.cluster.code else encodable(os.getcwd())
            facts = (request.target, request.variables, folder, takeover.claim)
            visiting = request.cluster, Visit(elaunch.__version__, *facts)
            return Brief(replace(plan, member=Member()), request.needs_store, visiting=visiting)
        if post is None:
            return Brief(plan)
        assert request.meeting
        member = Member(f"{socket.gethostname()} 0", request.meeting.rank)
        # The other nodes have URLs of their own, and this one may hold a password.
        shown = replace(plan.run.checkpoints, url=redact(plan.run.checkpoints.url), start_from=None)
        run = replace(plan.run, checkpoints=shown)
        charter = Charter(request.fixed, request.experiment, run, plan.nodes, takeover.claim)
        plan = replace(plan, member=member, address=post.address)
        return Brief(plan, request.needs_store, hosting=(post.port, charter))

    def _ray_environment(self, plan: Plan) -> dict[str, str]:
        if self._request.cluster:
            return embedded.guest_environment()
        token = self._post.token if self._post else secrets.token_hex(32)
        return embedded.environment(Path(plan.node_dir), token, alone=self._post is None)

    def _announce(self, plan: Plan) -> None:
        run = plan.run
        self._record(
            entries.Launched(
                run.id,
                self._request.name,
                socket.gethostname(),
                os.getpid(),
                run.generation,
                self._request.experiment,
                redact(run.checkpoints.url),
                self._takeover.step,
                plan.control_socket,
            )
        )
        notices = [*self._request.notices, *self._takeover.notices]
        if self._post and self._post.address == LOOPBACK:
            notices.append("only nodes on this host can join; for others, give --local-addr")
        for text in notices:
            self._record(entries.Notice(text))

    def _serve(
        self, children: Children, supervisor: Channel[_FromSupervisor], control: Control
    ) -> NoReturn:
        station = self._station
        while True:
            self._attend_outlets()
            sources: list[Any] = [supervisor, *children.sources(), *control.sources()]
            ready, signals = station.wait(sources)
            for wanted in control.requests(ready):
                supervisor.send(wanted)
            # Output comes first, so that a rank's last words stand before the news of its end.
            self._relay(children.hear_agents(ready))
            for message in supervisor.available():
                self._hear(message, control)
            if supervisor.closed:
                # Where nodes are replaced by a scheduler, a new head is the cure.
                code = PREEMPTED if self._post and self._has_attempt else GAVE_UP
                raise Over(Ended("failed", code, children.obituary("the supervisor or its Ray")))
            for number in signals:
                # Nodes that have joined are told, if the supervisor is there to tell them.
                if not (self._has_attempt or (self._post and children.arrivals)):
                    raise station.stopped_at_once(number)
                if notice := station.begin_to_stop(number):
                    supervisor.send(Signalled(number))
                    self._record(notice)
            for notice in children.continue_stopped():
                self._record(notice)
            if not children.revive_fork_server():
                raise Over(ending("failed", children.obituary("the fork server")))

    def _hear(self, message: _FromSupervisor, control: Control) -> None:
        match message:
            case Ended():
                raise Over(message)
            case Refusal():
                raise Over(Ended("failed", BAD_INPUT, message.text))
            case Output():
                self._display.relay(message)
            case Stacks(attempt=int(attempt)):
                self._keep_stacks(attempt, message.text)
            case Stacks():
                control.answer(message)
            case _:
                self._record(message)

    def _relay(self, messages: list[Output | Entry]) -> None:
        for message in messages:
            if isinstance(message, Output):
                self._display.relay(message)

    def _leave_word(self, plan: Plan, ended: Ended) -> None:
        """A node that is cut off would otherwise wait for a head that will not come."""
        shown = replace(ended, reason=redact(encodable(ended.reason)))
        with contextlib.suppress(CheckpointError):
            root = open_folder(plan.run.checkpoints.url)
            word = Ending(plan.run.generation, time.time(), shown)
            claims.write_ending(root, plan.run.generation, msgspec.json.encode(word))

    def _keep_stacks(self, attempt: int, text: str) -> None:
        path = self._request.run_dir / entries.stacks_file(attempt)
        with contextlib.suppress(OSError):  # the incident itself holds the most telling ones
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(redact(encodable(text)) + "\n", "utf-8")

    def _record(self, entry: Entry) -> None:
        self._has_attempt |= isinstance(entry, entries.AttemptStarted)
        self._display.show(entry)
        line = journal.line_of(entry)
        self._recorder.record(line)
        self._outlets.hear(line)

    def _attend_outlets(self) -> None:
        for notice in self._outlets.attend():
            self._record(notice)

    def _warn(self, text: str) -> None:
        self._display.show(entries.Notice(text, warning=True))
