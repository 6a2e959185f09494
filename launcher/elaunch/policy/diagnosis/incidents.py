"""Builds the journal's incidents, by adding the nodes' evidence and advice to a diagnosis."""

from elaunch.policy.attempt import Attempt
from elaunch.policy.diagnosis.diagnosis import Diagnosis
from elaunch.policy.states import NodesDrained, Resized, RunStopped
from elaunch.protocol import entries
from elaunch.protocol.diagnostics import Cause, matching
from elaunch.protocol.events import IncidentKind
from elaunch.protocol.exit_codes import BAD_INPUT
from elaunch.protocol.text import format_ranks, shorten

_MAX_NODES, _MAX_DIFFERENCES, _MAX_EVIDENCE, _MAX_RANKS = 3, 8, 64_000, 64
_ADVICE: dict[IncidentKind, str] = {
    "crash": "Read the end of the culprit's log. The other ranks failed only because it did.",
    "silent-exit": "Look for an exit or a return that only some ranks take, and for a loader that "
    "ends early. If a driver ended the process, name its logs in logs.extra.",
    "device": "Run `elaunch doctor` on that node, and look for the driver's errors in dmesg.",
    "non-finite": "Try a lower learning rate, gradient clipping or a wider dtype, and look at "
    "that step's data. If the array is meant to hold such values, name it in "
    "checkpoint.allow_non_finite.",
    "storage": "Check the store's space, and your access to it; the same command then resumes.",
    "node-lost": "See that host's kernel log, and logs/launcher.log in the run folder.",
}


def incident_of(
    attempt: Attempt, diagnosis: Diagnosis, causes: tuple[Cause, ...]
) -> entries.Incident:
    nodes = dict.fromkeys(attempt.node_of(rank) for rank in diagnosis.culprits) or attempt.hosts
    by_node = attempt.workers.node_diagnostics
    reports = [by_node[node] for node in nodes if node in by_node][:_MAX_NODES]
    resources = [f"{attempt.hosts[s.node]}: {line}" for s in reports for line in s.resources]
    side_lines = [line for report in reports for line in report.side_lines]
    differences = attempt.workers.differences.lines()[:_MAX_DIFFERENCES]
    known = dict.fromkeys([*diagnosis.causes, *matching(causes, "\n".join(side_lines))])
    advice = [*(cause.advice for cause in known), *diagnosis.advice]
    if not advice and diagnosis.kind in _ADVICE and diagnosis.exit_code != BAD_INPUT:
        advice = [_ADVICE[diagnosis.kind]]
    context = ["\n".join(lines) for lines in (side_lines, differences, resources) if lines]
    body = shorten(
        "\n\n".join(filter(None, ["\n".join(diagnosis.details), *diagnosis.evidence])),
        _MAX_EVIDENCE,
    )
    return entries.Incident(
        attempt.number,
        diagnosis.kind,
        diagnosis.culprits,
        diagnosis.step,
        diagnosis.summary,
        evidence="\n\n".join(filter(None, [body, *context])),
        log=diagnosis.log,
        details=(*diagnosis.details, *side_lines[:1], *differences[:1]),
        excerpt=(*diagnosis.excerpt, *side_lines[1:4], *differences[1:3], *resources[:4]),
        advice=tuple(advice),
        causes=tuple(cause.name for cause in known),
        stacks=entries.stacks_file(attempt.number) if diagnosis.stacks else None,
    )


def preemption(
    attempt: Attempt, reason: RunStopped | NodesDrained, failure: entries.Incident | None
) -> entries.Incident:
    """Blames no rank, because the scheduler's signal may have reached the ranks before elaunch."""
    if isinstance(reason, RunStopped):
        summary = f"stopped by {reason.signal.name}"
    else:
        summary = f"{attempt.describe_nodes(reason.notices)} {next(iter(reason.notices.values()))}"
    step, evidence = attempt.workers.step() or None, failure.evidence if failure else ""
    return entries.Incident(attempt.number, "preempted", [], step, summary, evidence)


def resize(attempt: Attempt, reason: Resized) -> entries.Incident:
    step = attempt.workers.step() or None
    return entries.Incident(attempt.number, "resize", [], step, reason.summary, "")


def describe_rows(attempt: Attempt, diagnosis: Diagnosis) -> str | None:
    """Lists the dataset rows that each rank had in the failed step, with the culprits first."""
    reported = attempt.workers.batch_rows.items()
    batches = [(rank, batch) for (rank, _), batch in reported if batch.step == diagnosis.step]
    batches.sort(key=lambda each: (each[0] not in diagnosis.culprits, each[0]))
    lines = [
        f"{format_ranks([rank])} had rows {', '.join(map(str, batch.rows))} (of {batch.size})"
        for rank, batch in batches[:_MAX_RANKS]
    ]
    return "\n".join(lines) or None
