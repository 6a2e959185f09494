"""Who is to blame for an attempt's end. Asked only once all of its ranks are dead or lost."""

import re
import signal
from dataclasses import dataclass

from elaunch.entries import Incident
from elaunch.events import Exited, Raised, Stage
from elaunch.processes import describe_exit
from elaunch.supervisor.policy.attempt import Attempt, step_of
from elaunch.text import format_ranks

# How gloo, NCCL, torch's store and JAX's coordinator say that somebody else is gone.
_PEER_IS_GONE = re.compile(
    r"(gloo|pair\.cc|nccl|c10d|Dist\w+Error).*"
    r"(Connection (closed|reset) by|Broken pipe|remote process exited|got 0 bytes)"
    r"|JAX distributed service detected fatal errors|another task died",
    re.IGNORECASE | re.DOTALL,
)
_TELLING_LINES = 12


@dataclass(frozen=True)
class Verdict:
    incident: Incident
    exit_code: int | None = None  # the run's, if no restart could help


@dataclass(frozen=True)
class _Failure:
    rank: int
    time: float
    exited: Exited | None
    raised: Raised | None


def left_early(exited: Exited) -> bool:
    """Whether a rank's own exit is a failure. Code 0 is one too, in the middle of its loop."""
    crashed = exited.code != 0 and not crashed_after_success(exited)
    return not exited.by_us and (crashed or exited.position.stage is Stage.LOOP)


def is_victim(attempt: Attempt, rank: int) -> bool:
    """Whether all that a failed rank has to say is that a peer is gone."""
    if attempt.world_size == 1:
        return False
    if raised := attempt.raised.get(rank):
        return bool(_PEER_IS_GONE.search(raised.summary))
    exited = attempt.exits[rank]
    if exited.code in (0, -signal.SIGKILL):
        return False
    return any(map(_PEER_IS_GONE.search, exited.last_lines[-_TELLING_LINES:]))


def crashed_after_success(exited: Exited) -> bool:
    """gloo's threads may abort a Python that is shutting down. The work is done by then."""
    return exited.position.done and exited.code in (-signal.SIGABRT, -signal.SIGSEGV)


def judge(attempt: Attempt) -> Verdict | None:
    """None if nothing went wrong."""
    # A lost node outranks the connection errors that it caused.
    if attempt.lost:
        ranks = sorted(rank for node in attempt.lost for rank in attempt.ranks_of(node))
        hosts = ", ".join(attempt.hosts[node] for node in attempt.lost)
        summary = f"lost {hosts}, with {format_ranks(ranks)}"
        steps = [step for at, _ in attempt.positions() if (step := step_of(at)) is not None]
        evidence = "\n".join(attempt.lost.values())
        return Verdict(
            Incident(
                attempt.number, "node-lost", ranks, min(steps, default=None), summary, evidence
            )
        )
    if attempt.overrun:
        return Verdict(attempt.overrun)
    failures = _failures(attempt)
    if not failures:
        return None
    # The first to fail, but a victim can be quicker to report than its culprit is to die.
    first = min(
        failures, key=lambda failure: (is_victim(attempt, failure.rank), failure.time, failure.rank)
    )
    if is_victim(attempt, first.rank):
        exits = (attempt.exits.get(rank) for rank in attempt.deserters())
        quitters = [_Failure(e.rank, e.time, e, None) for e in exits if e and e.code == 0]
        first = min(quitters, key=lambda failure: failure.time, default=first)
    return Verdict(_incident(attempt, first), first.raised.exit_code if first.raised else None)


def _failures(attempt: Attempt) -> list[_Failure]:
    failures = [
        _Failure(rank, raised.time, attempt.exits.get(rank), raised)
        for rank, raised in attempt.raised.items()
    ]
    return failures + [
        _Failure(rank, exited.time, exited, None)
        for rank, exited in attempt.exits.items()
        if left_early(exited) and rank not in attempt.raised
    ]


def _incident(attempt: Attempt, failure: _Failure) -> Incident:
    exited, raised = failure.exited, failure.raised
    who = f"rank {failure.rank} on {attempt.host_of(failure.rank)}"
    kind, evidence = "crash", []
    if exited and not exited.by_us:
        evidence.append(f"{who} {describe_exit(exited.code)}")
    if raised:
        kind = raised.kind
        summary = raised.summary if raised.exit_code else f"{who} raised {raised.summary}"
        evidence.append(raised.traceback.rstrip())
    elif exited:
        summary = evidence[0]
        if exited.code == 0:
            kind, summary = "silent-exit", f"{summary} in the middle of its loop"
        evidence += exited.last_lines
    culprits = [failure.rank]
    if is_victim(attempt, failure.rank):
        culprits, summary = [], f"{who} lost a peer, and no rank showed why"
    step, log = (step_of(exited.position), exited.log) if exited else (None, None)
    return Incident(attempt.number, kind, culprits, step, summary, "\n".join(evidence), log)
