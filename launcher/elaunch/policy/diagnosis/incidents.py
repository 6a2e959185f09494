"""From a case to its incident: the nodes' evidence and the advice are added here."""

from elaunch.policy.attempt import Attempt
from elaunch.policy.diagnosis.diagnosis import Diagnosis
from elaunch.protocol import entries
from elaunch.protocol.diagnostics import Cause, matching
from elaunch.protocol.events import IncidentKind
from elaunch.protocol.exit_codes import BAD_INPUT
from elaunch.protocol.text import shorten

_MOST_NODES, _MOST_DIFFERENCES, _MOST_EVIDENCE = 3, 8, 64_000
_ADVICE: dict[IncidentKind, str] = {
    "crash": "Read the culprit's log from its end: the other ranks' errors only follow from it.",
    "silent-exit": "Look for an exit or a return that only some ranks take, and for a loader that "
    "ends early. If a driver ended the process, name its logs in logs.extra.",
    "device": "Run `elaunch doctor` on that node, and look for the driver's errors in dmesg.",
    "non-finite": "Try a lower rate, gradient clipping or a wider dtype, and look at that step's "
    "data. If the array is meant to hold such values, name it in checkpoint.allow_non_finite.",
    "storage": "Check the store's space, and your access to it; the same command then resumes.",
    "node-lost": "See that host's kernel log, and logs/launcher.log in the run folder.",
}


def incident_of(attempt: Attempt, case: Diagnosis, causes: tuple[Cause, ...]) -> entries.Incident:
    theirs = dict.fromkeys(attempt.node_of(rank) for rank in case.culprits) or attempt.hosts
    surveys = [attempt.surveys[node] for node in theirs if node in attempt.surveys][:_MOST_NODES]
    resources = [f"{attempt.hosts[s.node]}: {line}" for s in surveys for line in s.resources]
    side_lines = [line for survey in surveys for line in survey.side_lines]
    differences = attempt.differences.lines()[:_MOST_DIFFERENCES]
    known = dict.fromkeys([*case.causes, *matching(causes, "\n".join(side_lines))])
    advice = [*(cause.advice for cause in known), *case.advice]
    if not advice and case.kind in _ADVICE and case.exit_code != BAD_INPUT:
        advice = [_ADVICE[case.kind]]
    context = ["\n".join(lines) for lines in (side_lines, differences, resources) if lines]
    body = shorten(
        "\n\n".join(filter(None, ["\n".join(case.details), *case.evidence])), _MOST_EVIDENCE
    )
    return entries.Incident(
        attempt.number,
        case.kind,
        case.culprits,
        case.step,
        case.summary,
        evidence="\n\n".join(filter(None, [body, *context])),
        log=case.log,
        details=(*case.details, *side_lines[:1], *differences[:1]),
        excerpt=(*case.excerpt, *side_lines[1:4], *differences[1:3], *resources[:4]),
        advice=tuple(advice),
        causes=tuple(cause.name for cause in known),
        stacks=entries.stacks_file(attempt.number) if case.stacks else None,
    )
