"""Decides when a standby is prepared, promoted or discarded.

A standby is the next attempt, started early on the nodes of the running one. The rules:

- There is at most one, and the next is prepared only when every node has ended the last.
- It is prepared once the running attempt has finished a step, so it never slows a restart.
- It does only what every node has room for, because its ranks make their collectives together.
- It is promoted only if it is ready on every node, and the next attempt has the same nodes.
- If one node drops it, all do. That is never an incident, and each retry waits longer.
"""

import enum
import math
from dataclasses import dataclass, field

from msgspec.structs import replace

from elaunch.policy.attempt import Attempt
from elaunch.policy.outbox import Outbox
from elaunch.policy.restarts import RestartPolicy, made_progress
from elaunch.policy.states import AttemptState
from elaunch.protocol import commands, entries, events
from elaunch.protocol.events import DropCause
from elaunch.protocol.plan import StandbyLimits
from elaunch.protocol.text import format_duration

# The first wait before a retry. Other causes would recur, so they get no retry in this attempt.
_RETRY_AFTER: dict[DropCause, float] = {"stale": 1.0, "failed": 30.0, "memory": 30.0, "device": 1.0}
_LONGEST_RETRY, _MANY_DROPS = 3600.0, 3
# A standby's deadlines: some seconds, and a multiple of the set-up of an ordinary attempt.
_IDLE_LIMIT, _BUSY_LIMIT = (10.0, 2), (1800.0, 30)
_NO_API = (
    "restart.standby has no effect, since a standby waits at job.restore or under elaunch's "
    "callback, and the script uses neither"
)


class _StandbyState(enum.Enum):
    CHECKING = enum.auto()  # The nodes are asked whether they have room.
    PREPARING = enum.auto()
    READY = enum.auto()


@dataclass
class _Standby:
    start: commands.Start  # as for the first node
    nodes: tuple[int, ...]
    limits: StandbyLimits
    began: float
    worked_at: float
    pending: set[int]  # the nodes that have yet to finish this state
    state: _StandbyState = _StandbyState.CHECKING
    working: set[int] = field(default_factory=set)


class StandbyCoordinator:
    def __init__(self, is_enabled: bool, out: Outbox) -> None:
        self._is_enabled, self._out = is_enabled, out
        self._standby: _Standby | None = None
        self._next: commands.Start | None = None  # for the running attempt's standby
        self._limits = StandbyLimits()  # for the rest of the launch
        self._stopping: set[int] = set()
        self._drops = 0  # during the running attempt
        self._not_before = -math.inf
        self._set_up = 0.0  # the seconds of the longest set-up so far

    def begin_attempt(self, start: commands.Start, ports: tuple[int, int]) -> None:
        """`start` has started an attempt, whose first node has reserved `ports` for a standby."""
        attempt, restarts = start.attempt + 1, start.restarts + 1
        self._next = replace(start, attempt=attempt, restarts=restarts, ports=ports, promotes=False)
        self._drops, self._not_before = 0, -math.inf

    def tick(self, attempt: Attempt, restarts: RestartPolicy, now: float) -> None:
        if not self._is_enabled:
            return
        if attempt.attempt_times:
            self._set_up = max(self._set_up, attempt.attempt_times.set_up)
        if self._standby:
            self._enforce_deadlines(self._standby, now)
        elif not self._stopping and now >= self._not_before and self._is_training(attempt, now):
            assert self._next
            nodes, allowed, devices = attempt.nodes, restarts.budget.allowed, restarts.devices
            start = replace(self._next, max_restarts=allowed, accelerated=devices.frameworks)
            self._standby = _Standby(start, nodes, self._limits, now, now, set(nodes))
            self._out.send(nodes, commands.CheckStandbyRoom(attempt.number, self._limits))

    def on_event(self, event: events.StandbyEvent, attempt: Attempt, now: float) -> None:
        standby = self._standby
        if isinstance(event, events.StandbyStopped):
            self._stopping.discard(event.node)
        elif standby is None or event.attempt != standby.start.attempt:
            return
        elif isinstance(event, events.StandbyDropped):
            where = f"on {attempt.hosts[event.node]}, " * (len(standby.nodes) > 1)
            self._drop(event.cause, f"{where}{event.reason}", now)
        elif isinstance(event, events.StandbyRoom):
            if standby.state is _StandbyState.CHECKING:
                self._on_room(standby, event)
        elif standby.state is _StandbyState.PREPARING:
            self._on_report(standby, event, now)

    def on_failure(self, kind: str) -> None:
        """An attempt has failed in this way."""
        if kind == "device":
            self.discard()  # The standby's contexts may be on the device that failed.
        elif kind == "oom" and self._standby:
            self._limits = replace(self._limits, uses_devices=False)

    def on_refusal(self, refusal: events.StandbyRefusal, has_good_step: bool) -> None:
        """A standby has turned out to be unusable after its promotion."""
        text = f"the standby cannot be used: {refusal.reason}"
        if refusal.is_stale or not has_good_step:
            self._out.add(entries.Notice(text))
        else:  # Every later standby would be refused in the same way.
            self._limits = replace(self._limits, warms_up=False, frees_state=False)
            self._out.warn_once(f"{text}. Later ones will not warm up, or free their state")

    def promote(self, nodes: tuple[int, ...]) -> commands.Start | None:
        """Returns how the standby was started, if it can be the attempt on these nodes."""
        standby = self._standby
        if standby and standby.state is _StandbyState.READY and standby.nodes == nodes:
            self._standby = None
            return standby.start
        self.discard()
        return None

    def remove_node(self, node: int) -> None:
        if self._standby and node in self._standby.nodes:
            self.discard()
        self._stopping.discard(node)

    def discard(self, reason: str = "", is_stuck: bool = False) -> None:
        standby, self._standby = self._standby, None
        if standby is None:
            return
        if standby.state is not _StandbyState.CHECKING:
            self._stopping = set(standby.nodes) - self._out.lost
            self._out.send(standby.nodes, commands.DiscardStandby(is_stuck))
        if reason or standby.state is not _StandbyState.CHECKING:
            self._out.add(entries.StandbyChanged(standby.start.attempt, "none", reason))

    def _is_training(self, attempt: Attempt, now: float) -> bool:
        if attempt.lifecycle.state is not AttemptState.RUNNING:
            return False
        statuses = [status for status, _ in attempt.workers.live()]
        if any(status.uses_api for status in statuses):
            return attempt.attempt_times is not None and made_progress(attempt, now)
        if any(status.stepping and not status.has_callback for status in statuses):
            self._out.warn_once(_NO_API)
        return False

    def _on_room(self, standby: _Standby, room: events.StandbyRoom) -> None:
        standby.limits &= room.limits
        standby.pending.discard(room.node)
        if standby.pending:
            return
        standby.state, standby.pending = _StandbyState.PREPARING, set(standby.nodes)
        for node_rank, node in enumerate(standby.nodes):
            start = replace(standby.start, node_rank=node_rank)
            self._out.send([node], commands.PrepareStandby(start, standby.limits))
        self._out.add(entries.StandbyChanged(standby.start.attempt, "preparing"))

    def _on_report(self, standby: _Standby, report: events.StandbyReport, now: float) -> None:
        standby.worked_at = now
        standby.working.discard(report.node)
        if report.state == "working":
            standby.working.add(report.node)
        elif report.state == "ready":
            standby.pending.discard(report.node)
        if not standby.pending:
            standby.state = _StandbyState.READY
            seconds, reason = round(now - standby.began, 2), _what_is_left(standby.limits)
            self._out.add(entries.StandbyChanged(standby.start.attempt, "ready", reason, seconds))

    def _enforce_deadlines(self, standby: _Standby, now: float) -> None:
        if standby.state is _StandbyState.READY:
            return
        if standby.working:
            standby.worked_at = now
        idle, busy = (least + times * self._set_up for least, times in (_IDLE_LIMIT, _BUSY_LIMIT))
        if now - standby.worked_at > idle:
            how = f"hung for {format_duration(round(idle))}"
        elif now - standby.began > busy:
            how = f"took over {format_duration(round(busy))}"
        else:
            return
        reason = f"its set-up {how}; see its stacks in logs/standby in the run folder"
        self._drop("failed", reason, now, is_stuck=True)

    def _drop(self, cause: DropCause, reason: str, now: float, is_stuck: bool = False) -> None:
        delay = _RETRY_AFTER.get(cause, math.inf) * 2 ** min(self._drops, 20)
        self._not_before = now + (min(delay, _LONGEST_RETRY) if cause in _RETRY_AFTER else delay)
        self._drops += 1
        if cause == "device":
            self._limits = replace(self._limits, uses_devices=False)
        if cause == "stale" and self._drops > _MANY_DROPS:
            fix = "If the job itself writes that file, read it after the restore"
            self._out.warn_once(f"the standby keeps being replaced, since {reason}. {fix}")
        elif cause == "stale":
            self._out.add(entries.Notice(f"the standby is replaced, since {reason}"))
        elif cause != "ended":
            self._out.warn_once(f"no standby is waiting: {reason}")
        self.discard("" if cause == "ended" else reason, is_stuck)


def _what_is_left(limits: StandbyLimits) -> str:
    if not limits.uses_devices:
        return "it waits before it uses a device, since the devices have no room for its set-up"
    return ""
