"""Whether the run is healthy, in a word and a sentence."""

from elaunch.journal.status import Status
from elaunch.journal.wording import incident_line
from elaunch.protocol.text import format_duration
from elaunch.report.page.costs import IncidentCost
from elaunch.report.page.history import elapsed
from elaunch.report.page.markup import Html, counted, tag, text

_DEAR = 0.1  # of the run's time
_LOOP = 3  # incidents with no step gained


def render(status: Status, setbacks: list[IncidentCost]) -> Html:
    tone, headline, detail = _judge(status, setbacks)
    return tag(f"div.verdict.{tone}", tag("strong", headline), tag("span", text(detail, 600)))


def _judge(status: Status, setbacks: list[IncidentCost]) -> tuple[str, str, str]:
    again = "The same command resumes it."
    match status.state:
        case "failed":
            return "bad", "Failed", _sentence(status.reason)
        case "dead":
            return "bad", "Dead", f"The launcher was killed, or its machine went down. {again}"
        case "preempted" | "interrupted":
            return "warn", status.state.title(), f"It stopped at step {status.step:,}. {again}"
        case "finished":
            return "good", "Finished", _record(status, setbacks)
    return _judge_live(status, setbacks)


def _judge_live(status: Status, setbacks: list[IncidentCost]) -> tuple[str, str, str]:
    if status.suspicion:
        return "bad", "Standing still", _sentence(status.suspicion.summary)
    if status.nodes and status.nodes.waiting:
        return "warn", "Waiting", f"It is waiting for {status.nodes.waiting}."
    ahead = _not_got_past(status, setbacks)
    if ahead >= _LOOP:
        return (
            "bad",
            "Failing repeatedly",
            f"Its last {ahead} attempts failed, and it has gained no step.",
        )
    if ahead:
        return "warn", "Recovering", _sentence(incident_line(setbacks[-1].incident))
    if status.state == "starting":
        return "warn", "Starting", "No rank has started yet."
    if status.progress and status.progress.metrics.get("loss", 0) is None:
        return "bad", "Diverged", "It is running, but its loss is not finite."
    if sum(setback.seconds for setback in setbacks) > _DEAR * status.seconds:
        return "warn", "Running, but losing time", _record(status, setbacks)
    return "good", "Healthy", _record(status, setbacks)


def _not_got_past(status: Status, setbacks: list[IncidentCost]) -> int:
    """How many of the latest incidents no new step has followed."""
    current = status.attempts.get(status.attempt)
    is_working = False
    if current and not current.incident and status.progress:
        uncounted = any(group.phase == "running" for group in status.progress.groups)
        is_current = status.progress.attempt == current.number
        is_working = is_current and (uncounted or bool(current.times and current.times.steps))
    reached = status.step if is_working else -1
    for place, setback in enumerate(reversed(setbacks)):
        times = setback.attempt.times
        if reached > (times.step if times else -1):
            return place
        if times and times.steps:
            reached = max(reached, times.step)
    return len(setbacks)


def _record(status: Status, setbacks: list[IncidentCost]) -> str:
    if not setbacks:
        return f"No incident in {format_duration(status.seconds)}."
    cost = format_duration(sum(setback.seconds for setback in setbacks))
    record = (
        f"{counted(len(setbacks), 'incident')} cost {cost} of {format_duration(status.seconds)}."
    )
    if not status.is_alive:
        return record
    calm = status.seconds - float(elapsed(status, status.end_of(setbacks[-1].attempt)))
    return f"{record} It has run for {format_duration(calm)} since the last."


def _sentence(words: str) -> str:
    return words and f"{words[0].upper()}{words[1:].rstrip('.')}."
