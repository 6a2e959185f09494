"""The nodes that there are, and which of them the next attempt runs on.

- A new node is used only once it has passed a check. One that fails is checked again and again.
- A culprit's node is checked again, and the next attempt waits a little for the answer. If it
  keeps failing that check it is given up, so that a scheduler can replace it.
- A node's first return is admitted at once. After each further one it waits, longer each time.
- A node that is to blame for three failures running is left out for an hour.
- Those last two hold only while the job can run without the node.
- Nodes keep their places, so that each finds its own part of a snapshot at home.
"""

import bisect
import collections
import itertools
import math
from dataclasses import dataclass, field

from elaunch.policy.attempt import Attempt
from elaunch.policy.devices import DeviceUse
from elaunch.policy.diagnosis.diagnosis import Diagnosis
from elaunch.policy.outbox import Outbox
from elaunch.policy.settings import PolicySettings
from elaunch.protocol import commands, entries, events
from elaunch.protocol.text import count, format_duration

STRIKES = 3
MEMORY = 3600.0  # how long departures and failures are held against a node
FIRST_PROBATION, LONGEST_PROBATION = 60.0, 1800.0
_CHECK_AGAIN = 10.0
_ANSWER_WITHIN = 30.0  # a sick driver may block a check for ever
GIVE_UP_AFTER = 45.0
_WITNESSES = 3
_UNCHECKED = "it is being checked"
_MOST_LISTED = 32


@dataclass
class _Past:
    """Of a node by its name, so across its returns."""

    departures: list[float] = field(default_factory=list)
    left_out_until: float = -math.inf


@dataclass
class Node:
    ready: events.NodeReady
    problem: str | None
    check_at: float = math.inf
    probation: float = 0.0
    admit_at: float = -math.inf
    going_by: float | None = None
    suspected_at: float = math.inf  # as a culprit's node, until it passes a check
    start_runtime: bool = False  # in those checks

    @property
    def name(self) -> str:
        return self.ready.member.name or self.ready.host

    @property
    def is_usable(self) -> bool:
        return not self.problem and not self.going_by


class NodePool:
    def __init__(self, rules: PolicySettings, out: Outbox, devices: DeviceUse) -> None:
        self.nodes: dict[int, Node] = {}
        self.busy: set[int] = set()  # started, and not ready again
        self.awaited: set[int] = set()  # culprits' nodes that have not answered their check
        self.fit = 0
        self._devices = devices
        self._counts, self._clustered, self._out = rules.nodes.allowed, rules.clustered, out
        self._past: dict[str, _Past] = collections.defaultdict(_Past)
        self._told: entries.Membership | None = None
        self._witnesses: collections.deque[int] = collections.deque(maxlen=_WITNESSES)
        self._blamed: collections.deque[tuple[str, float]] = collections.deque(maxlen=STRIKES)

    def hear_ready(self, ready: events.NodeReady, now: float) -> None:
        self.busy.discard(ready.node)
        if node := self.nodes.get(ready.node):
            node.ready = ready
            return
        self.nodes[ready.node] = node = Node(ready, _UNCHECKED if self._clustered else None)
        self.fit += node.problem is None
        if node.problem:
            self._check(ready.node)
        departures = sum(now - when < MEMORY for when in self._past[node.name].departures)
        if departures > 1:
            node.probation = min(FIRST_PROBATION * 2 ** min(departures - 2, 10), LONGEST_PROBATION)
            node.admit_at = now + node.probation

    def hear_checked(self, checked: events.HealthReport, now: float) -> None:
        node = self.nodes.get(checked.node)
        if node is None or node.problem is None:
            return
        if checked.problem:
            self._fail(node, checked.problem)
            node.check_at = now + _CHECK_AGAIN
        else:
            self.awaited.discard(checked.node)
            node.problem, node.suspected_at = None, math.inf
            self.fit += 1
            if checked.node not in self._witnesses:
                self._witnesses.append(checked.node)

    def tick(self, now: float) -> None:
        for number, node in self.nodes.items():
            if now >= node.check_at:
                node.check_at = math.inf
                self._check(number)
            if number in self.awaited and now >= node.suspected_at + _ANSWER_WITHIN:
                self._fail(node, f"it gave no answer in {format_duration(_ANSWER_WITHIN)}")

    def check_again(self, attempt: Attempt, case: Diagnosis, now: float) -> None:
        """A lone node has no stand-in, so only trouble with its devices is worth a check."""
        for number in sorted({attempt.node_of(rank) for rank in case.culprits}):
            node, of_device = self.nodes.get(number), case.kind == "device"
            if node is None or node.problem:
                continue
            if self._clustered or (of_device and node.ready.member.devices):
                node.problem, node.suspected_at, node.start_runtime = _UNCHECKED, now, of_device
                self.fit -= 1
                self.awaited.add(number)
                self._check(number)

    def given_up(self, now: float) -> list[Node]:
        return [node for node in self.nodes.values() if now >= node.suspected_at + GIVE_UP_AFTER]

    def remove(self, number: int, now: float) -> None:
        self.busy.discard(number)
        self.awaited.discard(number)
        if node := self.nodes.pop(number, None):
            self.fit -= node.problem is None
            departures = self._past[node.name].departures
            departures[:] = [*(when for when in departures if now - when < MEMORY), now]

    def blame(self, attempt: Attempt, culprits: list[int], now: float) -> str | None:
        """Returns the host that is left out for this, if the job can do without it."""
        theirs = {attempt.node_of(rank) for rank in culprits}
        node = self.nodes.get(theirs.pop()) if len(theirs) == 1 else None
        if node is None or len(attempt.hosts) == len(self.nodes) == 1:
            self._blamed.clear()
            return None
        self._blamed.append((node.name, now))
        if sum(name == node.name and now - when < MEMORY for name, when in self._blamed) < STRIKES:
            return None
        self._blamed.clear()
        self._past[node.name].left_out_until = now + MEMORY
        chosen = self.choose(attempt, now)
        return node.ready.host if chosen and node.ready.node not in chosen else None

    def bound(self, bounded: events.WorldSizeBounds, per_node: int) -> str | None:
        """Returns a warning, if that rules out some of the counts."""
        counts = tuple(n for n in self._counts if bounded.least <= n * per_node <= bounded.most)
        if counts in ((), self._counts):
            return None
        self._counts = counts
        how = "just" if len(counts) == 1 else "at most"
        return f"the job will run on {how} {count(counts[-1], 'node')}: {bounded.reason}"

    def pardon(self) -> None:
        """The failure has come again without them."""
        for past in self._past.values():
            past.left_out_until = -math.inf

    def can_grow_to(self, now: float) -> int:
        return self._count_for(sum(not self._objection(node, now) for node in self.nodes.values()))

    def choose(self, latest: Attempt | None, now: float) -> list[int] | None:
        """In the order of their ranks. None if there are too few."""
        before = latest.hosts if latest else {}

        def order(number: int) -> tuple[bool, float, int]:
            member = self.nodes[number].ready.member
            return not member.is_head, math.inf if member.rank is None else member.rank, number

        usable = [number for number, node in self.nodes.items() if node.is_usable]
        doubted = {number for number in usable if self._objection(self.nodes[number], now)}
        if len(usable) < self._counts[0]:
            return None
        usable.sort(key=lambda number: (number in doubted, number not in before, order(number)))
        # Doubted nodes come last, and only make up the least that the job can run on.
        wanted = self._count_for(len(usable) - len(doubted)) or self._counts[0]
        chosen = sorted(usable[:wanted], key=order)
        if len(chosen) != len(before):
            return chosen
        kept, new = set(chosen), (number for number in chosen if number not in before)
        return [number if number in kept else next(new) for number in before]

    def start(self, chosen: list[int]) -> list[events.NodeReady]:
        self.busy = set(chosen)
        for number in chosen:
            self.nodes[number].admit_at = -math.inf
        return [self.nodes[number].ready for number in chosen]

    def tell_membership(self, running: Attempt | None, now: float) -> None:
        if self._clustered and (membership := self.membership(running, now)) != self._told:
            self._told = membership
            self._out.add(membership)

    def membership(self, running: Attempt | None, now: float) -> entries.Membership:
        """With no attempt running, it is of a run that waits for nodes."""
        used = running.hosts if running else {}
        reasons = (
            entries.IdleNode(node.ready.host, why)
            for number, node in self.nodes.items()
            if number not in used and (why := self._why_idle(node, bool(running), now))
        )
        listed = tuple(itertools.islice(reasons, _MOST_LISTED))
        waiting = None
        if not running:
            usable = sum(node.is_usable for node in self.nodes.values())
            least = self._counts[0]
            waiting = f"{count(least - usable, 'more node')} ({usable} of at least {least} here)"
        idle = sum(number not in used for number in self.nodes)
        return entries.Membership(len(used), idle, listed, waiting)

    def _why_idle(self, node: Node, running: bool, now: float) -> str | None:
        if node.problem == _UNCHECKED or (not running and not node.problem):
            return None
        return self._objection(node, now) or "it is a spare"

    def _objection(self, node: Node, now: float) -> str | None:
        if node.problem or node.going_by:
            return node.problem or "it is going"
        if now < self._past[node.name].left_out_until:
            return f"it was to blame for {STRIKES} failures running"
        if now < node.admit_at:
            return f"it keeps coming and going, so it waits for {format_duration(node.probation)}"
        return None

    def _count_for(self, nodes: int) -> int:
        place = bisect.bisect_right(self._counts, nodes)
        return self._counts[place - 1] if place else 0

    def _fail(self, node: Node, problem: str) -> None:
        node.problem = f"it failed its check: {problem}"
        if node.ready.node in self.awaited:
            self.awaited.remove(node.ready.node)
            text = f"{node.ready.host} is not used for now, since {node.problem}"
            self._out.add(entries.Notice(text, warning=True))

    def _check(self, number: int) -> None:
        node = self.nodes[number]
        again = node.suspected_at < math.inf
        # After a failure, one of the peers may be dead and not yet lost.
        peers = () if again else tuple(n for n in self._witnesses if n in self.nodes)
        check = commands.CheckHealth(peers, self._devices.needed, again, node.start_runtime)
        self._out.send([number], check)
