"""Whether the run is healthy, in a word and a sentence."""

from elaunch.journal.wording import incident_line
from elaunch.protocol.text import format_duration
from elaunch.report.page.costs import IncidentCost
from elaunch.report.page.markup import Html, counted, tag, text
from elaunch.report.page.story import Story

_DEAR = 0.1  # of the run's time
_LOOP = 3  # incidents with no step gained


def render(story: Story, setbacks: list[IncidentCost]) -> Html:
    tone, headline, detail = _judge(story, setbacks)
    return tag(f"div.verdict.{tone}", tag("strong", headline), tag("span", text(detail, 600)))


def _judge(story: Story, setbacks: list[IncidentCost]) -> tuple[str, str, str]:
    status = story.status
    again = "The same command resumes it."
    match status.state:
        case "failed":
            return "bad", "Failed", _sentence(status.reason)
        case "dead":
            return "bad", "Dead", f"The launcher was killed, or its machine went down. {again}"
        case "preempted" | "interrupted":
            return "warn", status.state.title(), f"It stopped at step {status.step:,}. {again}"
        case "finished":
            return "good", "Finished", _record(story, setbacks)
    return _judge_live(story, setbacks)


def _judge_live(story: Story, setbacks: list[IncidentCost]) -> tuple[str, str, str]:
    status = story.status
    if status.suspicion:
        return "bad", "Standing still", _sentence(status.suspicion.summary)
    if status.nodes and status.nodes.waiting:
        return "warn", "Waiting", f"It is waiting for {status.nodes.waiting}."
    ahead = _not_got_past(story, setbacks)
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
    if sum(setback.seconds for setback in setbacks) > _DEAR * story.seconds:
        return "warn", "Running, but losing time", _record(story, setbacks)
    return "good", "Healthy", _record(story, setbacks)


def _not_got_past(story: Story, setbacks: list[IncidentCost]) -> int:
    """How many of the latest incidents no new step has followed."""
    status = story.status
    current = story.attempts.get(status.attempt)
    is_working = False
    if current and not current.incident and status.progress:
        uncounted = any(group.phase == "running" for group in status.progress.groups)
        is_current = status.progress.attempt == current.number
        is_working = is_current and (
            uncounted or bool(current.attempt_times and current.attempt_times.steps)
        )
    reached = status.step if is_working else -1
    for place, setback in enumerate(reversed(setbacks)):
        attempt_times = setback.attempt.attempt_times
        if reached > (attempt_times.step if attempt_times else -1):
            return place
        if attempt_times and attempt_times.steps:
            reached = max(reached, attempt_times.step)
    return len(setbacks)


def _record(story: Story, setbacks: list[IncidentCost]) -> str:
    if not setbacks:
        return f"No incident in {format_duration(story.seconds)}."
    cost = format_duration(sum(setback.seconds for setback in setbacks))
    record = (
        f"{counted(len(setbacks), 'incident')} cost {cost} of {format_duration(story.seconds)}."
    )
    if not story.status.is_alive:
        return record
    calm = story.seconds - float(story.elapsed(story.end_of(setbacks[-1].attempt)))
    return f"{record} It has run for {format_duration(calm)} since the last."


def _sentence(words: str) -> str:
    return words and f"{words[0].upper()}{words[1:].rstrip('.')}."
