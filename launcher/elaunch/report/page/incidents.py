"""Each incident with its stacks and log lines, as far as the page's size allows."""

import shlex
from dataclasses import dataclass

from elaunch.journal.goodput import PLANNED_KINDS
from elaunch.journal.status import Status
from elaunch.protocol.entries import Incident
from elaunch.protocol.text import format_duration, format_ranks
from elaunch.report.page.costs import IncidentCost, IncidentGroup
from elaunch.report.page.markup import Content, Html, counted, folded, join, moment, note, tag, text

_SHORT_BYTES, _WHOLE_BYTES = 2_400_000, 1_000_000  # for all short forms, and all whole evidence
_SHOWN, _MOST_PROBLEMS, _LONGEST_EVIDENCE = 20, 40, 80_000
_SHORTEST_EXCERPT, _LONGEST_EXCERPT = 300, 4000


@dataclass(frozen=True)
class IncidentSection:
    markup: Html
    attempts: set[int]  # the attempts whose incidents are listed


def tone_of(incident: Incident) -> str:
    return "planned" if incident.kind in PLANNED_KINDS else "bad"


def badge(incident: Incident) -> Html:
    return tag(f"span.badge.{tone_of(incident)}", text(incident.kind, 30))


def link(incident: Incident, content: Content) -> Html:
    return tag("a", content, href=f"#attempt-{incident.attempt}")


def render(
    status: Status, costs: list[IncidentCost], problems: list[IncidentGroup], place: str
) -> IncidentSection:
    """Space goes first to the latest incident of each problem, and then to the newest others."""
    examples = [problem.costs[-1] for problem in problems[:_MOST_PROBLEMS]]
    by_need = {it.attempt.number: it for it in [*examples, *reversed(costs)]}
    share = _SHORT_BYTES // 3 // max(1, len(costs))
    excerpt = min(max(share, _SHORTEST_EXCERPT), _LONGEST_EXCERPT)
    rows, short_room, whole_room, shortened = {}, _SHORT_BYTES, _WHOLE_BYTES, 0
    for number, cost in by_need.items():
        incident = cost.incident
        whole = None
        if len(incident.evidence) <= min(whole_room, _LONGEST_EVIDENCE):
            whole = text(incident.evidence)
        if whole is not None and whole.size <= whole_room:
            row = _row(status, cost, _evidence(incident, whole))
            whole_room, short_room = whole_room - whole.size, short_room + whole.size
        else:
            row = _row(status, cost, _excerpt(incident, excerpt, place))
            whole = None
        if (short_room := short_room - row.size) < 0:
            break
        shortened += 1 if whole is None else 0
        rows[number] = row
    ordered = [rows[number] for number in sorted(rows, reverse=True)]
    shown = len(ordered) if len(ordered) <= _SHOWN + 5 else _SHOWN
    cuts = [f"the evidence of {counted(shortened, 'incident')} is shortened"] if shortened else []
    if left_out := len(costs) - len(rows):
        cuts.append(f"{left_out:,} of the oldest are left out")
    how = note(
        f"To keep this page small, {' and '.join(cuts)}. ",
        tag("code", _why(place, "N")),
        " prints all of any one.",
    )
    markup = join(
        how if cuts else None,
        ordered[:shown],
        folded(f"{len(ordered) - shown:,} earlier", ordered[shown:]) if ordered[shown:] else None,
    )
    return IncidentSection(markup, set(rows))


def suspicion(incident: Incident) -> Html:
    """Show the incident that a suspected hang will become unless the attempt makes progress."""
    head = tag(
        "summary", tag("span.badge.bad", "now"), tag("span.what", text(incident.summary, 300))
    )
    body = _account(incident), _evidence(incident, text(incident.evidence, _LONGEST_EVIDENCE))
    return tag("details.incident", head, tag("div", body), open="")


def _row(status: Status, cost: IncidentCost, evidence: Content) -> Html:
    incident = cost.incident
    step = "" if incident.step is None else f", step {incident.step:,}"
    head = tag(
        "summary",
        badge(incident),
        tag("span.what", text(incident.summary.partition("\n")[0], 240)),
        tag("span.aside", f"attempt {incident.attempt}{step} · {format_duration(cost.seconds)}"),
    )
    body = _facts(status, cost), _account(incident), evidence
    # A link to something inside a `details` unfolds it.
    return tag("details.incident", head, tag("div", body, id=f"attempt-{incident.attempt}"))


def _facts(status: Status, cost: IncidentCost) -> Html:
    incident, hosts = cost.incident, cost.attempt.culprit_hosts
    parts = {
        "to detect": cost.detection,
        "of lost work": cost.redone,
        "to restart": cost.restart,
    }
    following = status.attempts.get(incident.attempt + 1)
    culprits = format_ranks(incident.ranks) if incident.ranks else "not known"
    facts = {
        "When": moment(status.end_of(cost.attempt)),
        "Culprit": f"{culprits} on {', '.join(hosts)}" if hosts else culprits,
        "Cause": ", ".join(incident.causes),
        "Cost": ", ".join(
            f"{format_duration(it)} {how}" for how, it in parts.items() if it >= 0.005
        ),
        "Then": "",
        "Log": incident.log,
        "All stacks": incident.stacks,
        "Replay": incident.replay,
    }
    if following and (resumed := following.resumed):
        lost = "" if resumed.steps_lost is None else f", {counted(resumed.steps_lost, 'step')} lost"
        facts["Then"] = f"resumed from step {resumed.step:,} ({resumed.source}){lost}"
    return tag(
        "dl", ((tag("dt", name), tag("dd", text(it, 600))) for name, it in facts.items() if it)
    )


def _account(incident: Incident) -> Content:
    details = [line for line in incident.details if line not in incident.evidence]
    lines = [*incident.summary.splitlines()[1:], *details, *filter(None, [incident.rows])]
    return (
        [tag("p.advice", text(advice, 600)) for advice in incident.advice[:3]],
        tag("pre", text("\n".join(lines), 2000)) if lines else None,
    )


def _evidence(incident: Incident, whole: Html) -> Html | None:
    return tag("pre", whole) if whole and incident.evidence != incident.summary else None


def _excerpt(incident: Incident, most: int, place: str) -> Content:
    details = [line for line in incident.details[:3] if line in incident.evidence]
    lines = [*details, *(incident.excerpt or incident.evidence.splitlines()[-16:])]
    whole = note("All of the evidence: ", tag("code", _why(place, str(incident.attempt))))
    return tag("pre", text("\n".join(lines), most)), whole


def _why(place: str, attempt: str) -> str:
    return f"elaunch why {shlex.quote(place)} --attempt {attempt} --full"
