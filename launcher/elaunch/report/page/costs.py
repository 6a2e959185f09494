"""What each incident cost, and which incidents are one problem."""

import itertools
import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from elaunch.journal.goodput import Goodput
from elaunch.journal.status import Status
from elaunch.journal.summaries import AttemptSummary
from elaunch.protocol.entries import Incident
from elaunch.report.page.history import History, elapsed

# What tells two crashes, or two hangs, apart.
_SYMPTOM = re.compile(r"raised [\w.]+|killed by SIG\w+|stopped by a signal|hung in \S+")
_REPEATS = 3


@dataclass
class IncidentCost:
    attempt: AttemptSummary
    incident: Incident
    detection: float = 0.0
    redone: float = 0.0
    restart: float = 0.0

    @property
    def seconds(self) -> float:
        return self.detection + self.redone + self.restart


@dataclass(frozen=True)
class Problem:
    setbacks: list[IncidentCost]
    host: str | None  # if it has far more than its share of them

    @property
    def seconds(self) -> float:
        return sum(setback.seconds for setback in self.setbacks)

    @property
    def latest(self) -> Incident:
        return self.setbacks[-1].incident


def setbacks_of(status: Status, history: History) -> list[IncidentCost]:
    setbacks = {it.number: IncidentCost(it, incident) for it, incident in status.failed_attempts()}
    if goodputs := status.goodput_by_attempt():
        _share_out(status, goodputs, setbacks)
    else:
        _count_downtime(status, history, setbacks)
    return list(setbacks.values())


def _share_out(
    status: Status, goodputs: dict[int, Goodput], setbacks: dict[int, IncidentCost]
) -> None:
    """The way to an attempt's loop is charged to the incidents since the loop before it."""
    waiting: list[IncidentCost] = []
    has_looped = False
    for attempt in status.attempts.values():
        if spent := goodputs.get(attempt.number):
            left = spent.restart + spent.start_up * has_looped
            for earlier in waiting:
                left -= earlier.restart
            if waiting and has_looped:
                waiting[0].restart += max(0.0, left)
            waiting, has_looped = [], True
        if setback := setbacks.get(attempt.number):
            waiting.append(setback)
            if spent:
                setback.detection, setback.redone = spent.detection, spent.redone
            else:
                setback.restart = status.end_of(attempt) - attempt.started


def _count_downtime(status: Status, history: History, setbacks: dict[int, IncidentCost]) -> None:
    """With no steps to count, only the time until the script ran again is known."""
    attempts = list(status.attempts.values())
    for attempt, following in itertools.pairwise(attempts):
        if setback := setbacks.get(attempt.number):
            phases = history.phases.get(following.number, [(following.started, "running")])
            running = (time for time, phase in phases if phase == "running")
            again = next(running, status.end_of(following))
            down, up = elapsed(status, [status.end_of(attempt), again])
            setback.restart = max(0.0, float(up - down))


def problems_of(status: Status, setbacks: list[IncidentCost]) -> list[Problem]:
    """The dearest first, after the one that ended a failed run."""
    alike: dict[object, list[IncidentCost]] = defaultdict(list)
    for setback in setbacks:
        incident = setback.incident
        symptom = _SYMPTOM.search(incident.summary)
        alike[incident.kind, incident.causes or (symptom and symptom[0])].append(setback)
    hosts = len(set().union(*(attempt.hosts.values() for attempt in status.attempts.values())))
    problems = [problem for group in alike.values() for problem in _by_host(group, hosts)]
    fatal = setbacks[-1] if setbacks and status.state == "failed" else None
    return sorted(problems, key=lambda it: (it.setbacks[-1] is not fatal, -it.seconds))


def culprit_hosts(setbacks: list[IncidentCost]) -> Counter[str]:
    return Counter(host for setback in setbacks for host in setback.attempt.culprit_hosts)


def _by_host(group: list[IncidentCost], hosts: int) -> list[Problem]:
    """A host that chance cannot account for is a problem of its own."""
    steps = {setback.incident.step for setback in group}
    if len(steps) == 1 and None not in steps:  # the step is at fault, wherever it runs
        return [Problem(group, None)]
    for host, _ in culprit_hosts(group).most_common(1):
        expected = len(group) / hosts
        deviation = (expected * (1 - 1 / hosts)) ** 0.5
        theirs = [it for it in group if it.attempt.culprit_hosts == [host]]
        if hosts > 1 and len(theirs) >= max(_REPEATS, len(group) / 4, expected + 2.5 * deviation):
            rest = [it for it in group if it.attempt.culprit_hosts != [host]]
            return [Problem(theirs, host), *_by_host(rest, hosts)]
    return [Problem(group, None)] if group else []
