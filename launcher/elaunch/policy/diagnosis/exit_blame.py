"""Who is to blame for an attempt's end. Asked only once all of its ranks are dead or lost."""

import re
import signal
from dataclasses import dataclass, replace

from elaunch.policy.attempt import Attempt, gives_signals, step_of
from elaunch.policy.diagnosis import startup_errors
from elaunch.policy.diagnosis.diagnosis import UNDECIDED, Diagnosis, last_logged
from elaunch.protocol.diagnostics import HOST_OOM, Cause, LogMatch, matching
from elaunch.protocol.events import SAVING, IncidentKind, NonFiniteState, Stage, WorkerExited
from elaunch.protocol.exit_codes import describe_exit
from elaunch.protocol.text import format_ranks

# How gloo, NCCL, torch's store and JAX's coordinator say that somebody else is gone.
_PEER_IS_GONE = re.compile(
    r"(gloo|pair\.cc|nccl|c10d|Dist\w+Error).*"
    r"(Connection (closed|reset) by|Broken pipe|remote process exited|got 0 bytes)"
    r"|JAX distributed service detected fatal errors|another task died",
    re.IGNORECASE | re.DOTALL,
)
# How they say that a wait for somebody else has reached its timeout.
_WAIT_TIMED_OUT = re.compile(
    r"Timed out waiting \d+ms for|Watchdog caught collective operation timeout"
    r"|NCCL operation timed out|Operation timed out after|wait timeout after \d+ms"
    r"|failed to pass monitoredBarrier|DEADLINE_EXCEEDED.*(GetKeyValue|Barrier)"
)
_KILLED_CHILD = "killed by signal: Killed"  # a DataLoader's words
_SIGNAL_ADVICE = (
    "A signal with no message came from outside, or from native code: set PYTHONFAULTHANDLER=1 to "
    "see where."
)
_TELLING_LINES, _EXCERPT_LINES = 12, 8


@dataclass(frozen=True)
class _Failure:
    rank: int
    time: float


def left_early(exited: WorkerExited) -> bool:
    """Whether a rank's own exit is a failure. Code 0 is one too, in the middle of its loop."""
    if exited.by_us:
        return False
    crashed = exited.code != 0 and not crashed_after_success(exited)
    return crashed or exited.status.stage is Stage.LOOP


def is_victim(attempt: Attempt, rank: int) -> bool:
    """Whether all that a failed rank has to say is that a peer is gone."""
    if attempt.world_size == 1:
        return False
    if raised := attempt.raised.get(rank):
        return bool(_PEER_IS_GONE.search(raised.summary))
    exited = attempt.exits.get(rank)
    if exited is None or (exited.code in (0, -signal.SIGKILL) and rank not in attempt.leaving):
        return False
    return any(map(_PEER_IS_GONE.search, exited.last_lines[-_TELLING_LINES:]))


def timeout_of(attempt: Attempt, rank: int) -> str | None:
    """The line in which a rank says that its wait timed out, if no other rank has failed."""
    if [failure.rank for failure in _failures(attempt)] != [rank]:
        return None
    if raised := attempt.raised.get(rank):
        lines = [raised.summary]
    else:
        exited = attempt.exits.get(rank)
        if exited is None or exited.code in (0, -signal.SIGKILL):
            return None
        # NCCL's watchdog prints a long C++ stack between its message and the abort.
        lines = [
            *exited.last_lines[-_TELLING_LINES:],
            *(log_match.line for log_match in exited.log_matches),
        ]
    return next(filter(_WAIT_TIMED_OUT.search, lines), None)


def has_logged_timeout(attempt: Attempt) -> bool:
    return any(
        _WAIT_TIMED_OUT.search(log_match.line) for log_match in attempt.log_matches(passed_too=True)
    )


def has_failure(attempt: Attempt) -> bool:
    return bool(_failures(attempt))


def only_victims(attempt: Attempt) -> bool:
    failures = _failures(attempt)
    return bool(failures) and all(is_victim(attempt, failure.rank) for failure in failures)


def crashed_after_success(exited: WorkerExited) -> bool:
    """gloo's threads may abort a Python that is shutting down. The work is done by then."""
    return exited.status.done and exited.code in (-signal.SIGABRT, -signal.SIGSEGV)


def judge(attempt: Attempt, causes: tuple[Cause, ...]) -> Diagnosis | None:
    """None if nothing went wrong."""
    case = _case(attempt, causes)
    if case is None:
        return None
    case = startup_errors.of_every_rank(attempt, case)
    if not case.suspects and _was_saving(attempt, case.culprits):
        details = (*case.details, "it happened in a save, before that step had begun")
        return replace(case, details=details, in_step=False)
    return case


def _was_saving(attempt: Attempt, culprits: list[int]) -> bool:
    saving = {rank for at, ranks in attempt.positions() if at.phase == SAVING for rank in ranks}
    saving |= {rank for rank, raised in attempt.raised.items() if raised.in_save}
    return saving.issuperset(culprits or range(attempt.world_size))


def _case(attempt: Attempt, causes: tuple[Cause, ...]) -> Diagnosis | None:
    # A lost node outranks the connection errors that it caused.
    if attempt.lost:
        ranks = sorted(rank for node in attempt.lost for rank in attempt.ranks_of(node))
        summary = f"lost {attempt.where(attempt.lost)}, with {format_ranks(ranks)}"
        reasons = tuple(dict.fromkeys(attempt.lost.values()))
        excerpt = tuple(reasons[0].splitlines()[:_EXCERPT_LINES])
        step = attempt.running_step([])
        return Diagnosis("node-lost", ranks, step, summary, excerpt=excerpt, evidence=reasons)
    if attempt.stall:
        return attempt.stall
    if attempt.poisoned:
        return _non_finite(attempt.poisoned)
    failures = _failures(attempt)
    if not failures:
        return None
    # The first to fail, but a victim can be quicker to report than its culprit is to die.
    failures.sort(key=lambda each: (each.time, each.rank))
    first = next((each for each in failures if not is_victim(attempt, each.rank)), failures[0])
    case, victim = _failure(attempt, first.rank, causes), is_victim(attempt, first.rank)
    secondary = victim or (case.causes and all(cause.secondary for cause in case.causes))
    if secondary and (earlier := _device_error_before(attempt, first, causes)):
        return earlier
    if victim:
        return _desertion(attempt, case) or replace(
            case,
            culprits=[],
            summary=f"{attempt.who([first.rank])} lost a peer, and no rank showed why",
            details=(UNDECIDED,),
        )
    return case


def _failures(attempt: Attempt) -> list[_Failure]:
    times = {rank: exited.time for rank, exited in attempt.exits.items() if left_early(exited)}
    times |= {rank: leaving.time for rank, (leaving, _) in attempt.leaving.items()}
    times |= {rank: raised.time for rank, raised in attempt.raised.items()}
    return [_Failure(rank, time) for rank, time in times.items()]


def _failure(attempt: Attempt, rank: int, causes: tuple[Cause, ...]) -> Diagnosis:
    who, exited, raised = attempt.who([rank]), attempt.exits.get(rank), attempt.raised.get(rank)
    ending = f"{who} {describe_exit(exited.code)}" if exited and not exited.by_us else ""
    log_matches = _telling_log_matches(exited, causes, fatal_only=raised is not None)
    news = [
        log_match.line
        for log_match in log_matches
        if not (raised and log_match.line[-40:] in raised.summary)
    ]
    details = [f"rank {rank} logged: {line}" for line in dict.fromkeys(news)]
    named = {log_match.cause for log_match in log_matches}
    kind: IncidentKind = "crash"
    if raised:
        kind, signature = raised.kind, re.sub(r"0x[0-9a-f]+|\d+", "", raised.summary)
        summary = raised.summary if raised.exit_code else f"{who} raised {raised.summary}"
        lines = raised.traceback.splitlines()
        named |= {cause.name for cause in matching(causes, raised.summary)}
    else:
        code = attempt.leaving[rank][0].code if rank in attempt.leaving else None
        summary = ending or f"{who} called sys.exit({code})"
        lines, signature = exited.last_lines if exited else [], summary.removeprefix(who)
        if exited and exited.code == 0:
            kind, summary = "silent-exit", f"{summary} in the middle of its loop"
        if not log_matches:
            details += last_logged(rank, lines)
    if exited and exited.by_us and attempt.overstayed:
        details.append("its process did not end by itself, and was killed")
    if _was_oom_killed(attempt, rank):
        named.add(HOST_OOM)
        details.insert(0, "the kernel's OOM killer struck on its node")
    known = tuple(cause for cause in causes if cause.name in named)
    if kind == "crash":
        kind = next((cause.kind for cause in known if cause.kind != "crash"), kind)
    return Diagnosis(
        kind,
        [rank],
        step_of(exited.status) if exited else None,
        summary,
        details=tuple(details),
        excerpt=tuple(lines[-_EXCERPT_LINES:]),
        evidence=tuple(filter(None, [ending, "\n".join(lines)])),
        advice=() if raised or known or not (exited and exited.code < 0) else (_SIGNAL_ADVICE,),
        causes=known,
        log=exited.log if exited else None,
        signature=signature,
        exit_code=raised.exit_code if raised else None,
    )


def _telling_log_matches(
    exited: WorkerExited | None, causes: tuple[Cause, ...], fatal_only: bool
) -> list[LogMatch]:
    """After an exception, its own message says more than what was logged on the way."""
    if exited is None:
        return []
    fatal = {cause.name for cause in causes if cause.fatal}
    # With no sign of progress a clue never goes stale, so there it must be among the last lines.
    last = "\n".join(exited.last_lines[-_TELLING_LINES:])
    return [
        log_match
        for log_match in exited.log_matches
        if not log_match.passed
        and (gives_signals(exited.status) or log_match.line in last)
        and not (fatal_only and (log_match.doubted or log_match.cause not in fatal))
    ]


def _was_oom_killed(attempt: Attempt, rank: int) -> bool:
    survey, exited = attempt.surveys.get(attempt.node_of(rank)), attempt.exits.get(rank)
    raised = attempt.raised.get(rank)
    killed = exited is not None and exited.code == -signal.SIGKILL and not exited.by_us
    return bool(
        survey and survey.oom_kills and (killed or (raised and _KILLED_CHILD in raised.summary))
    )


def _device_error_before(
    attempt: Attempt, first: _Failure, causes: tuple[Cause, ...]
) -> Diagnosis | None:
    fatal = {cause.name: cause for cause in causes if cause.fatal}
    for log_match in attempt.log_matches(passed_too=not is_victim(attempt, first.rank)):
        if log_match.cause in fatal and not log_match.doubted and log_match.time <= first.time:
            cause, exited = fatal[log_match.cause], attempt.exits.get(log_match.rank)
            return Diagnosis(
                cause.kind,
                [log_match.rank],
                attempt.running_step([log_match.rank]),
                f"{attempt.who([log_match.rank])} logged signs of {log_match.cause} first",
                details=(
                    f"rank {log_match.rank} logged: {log_match.line}",
                    f"rank {first.rank} then failed",
                ),
                evidence=("\n".join(exited.last_lines),) if exited else (),
                causes=(cause,),
                log=exited.log if exited else None,
                signature=log_match.cause,
            )
    return None


def _desertion(attempt: Attempt, victims: Diagnosis) -> Diagnosis | None:
    """Of the ranks that ended as if all were well, the one that got least far."""
    gone = [attempt.exits[rank] for rank in attempt.quitters() if rank in attempt.exits]
    gone = [exited for exited in gone if exited.rank not in victims.culprits]
    if not gone:
        return None
    exited = min(gone, key=lambda each: (each.status.done, each.collectives, each.time))
    rank, lines = exited.rank, exited.last_lines
    how = describe_exit(0) if exited.code == 0 else "ended with no error"
    details = [f"{format_ranks(victims.culprits)} then failed for want of it"]
    return Diagnosis(
        "silent-exit",
        [rank],
        attempt.running_step([rank]),
        f"{attempt.who([rank])} {how} while others needed it",
        details=(*details, *last_logged(rank, lines)),
        excerpt=tuple(lines[-_EXCERPT_LINES:]),
        evidence=("\n".join(lines), victims.summary),
        log=exited.log,
    )


def _non_finite(poisoned: NonFiniteState) -> Diagnosis:
    undecided = () if poisoned.culprits else (UNDECIDED,)
    return Diagnosis(
        "non-finite",
        poisoned.culprits,
        poisoned.step,
        poisoned.summary,
        details=("it was not stored", *undecided),
        suspects=poisoned.suspects,
        probes=poisoned.probes,
        in_step=poisoned.suspects[0] == poisoned.suspects[1],
    )
