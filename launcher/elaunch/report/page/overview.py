"""The top of the page: whether the run is healthy, what its incidents cost, and what to fix."""

from elaunch.report.page import chart
from elaunch.report.page.costs import Problem, Setback, culprit_hosts
from elaunch.report.page.incidents import badge, link
from elaunch.report.page.markup import Content, Html, counted, folded, join, note, tag, text
from elaunch.report.page.outliers import Ranks
from elaunch.report.page.ranks import findings
from elaunch.report.page.story import Story
from elaunch.report.wording import incident_line
from elaunch.text import format_duration, format_ranks

_SHOWN_PROBLEMS, _MOST_PROBLEMS, _MOST_HOSTS, _MOST_FINDINGS = 4, 40, 3, 3
_DEAR = 0.1  # of the run's time
_LOOP = 3  # incidents with no step gained


def verdict(story: Story, setbacks: list[Setback]) -> Html:
    tone, headline, detail = _judge(story, setbacks)
    return tag(f"div.verdict.{tone}", tag("strong", headline), tag("span", text(detail, 600)))


def _judge(story: Story, setbacks: list[Setback]) -> tuple[str, str, str]:
    status = story.status
    again = "The same command resumes it."
    match status.state:
        case "failed":
            last = (
                f" The last incident was {incident_line(setbacks[-1].incident)}" if setbacks else ""
            )
            return "bad", "Failed", f"{_sentence(status.reason)}{last}"
        case "dead":
            return "bad", "Dead", f"The launcher was killed, or its machine went down. {again}"
        case "preempted" | "interrupted":
            return "warn", status.state.title(), f"It stopped at step {status.step:,}. {again}"
        case "finished":
            return "good", "Finished", _record(story, setbacks)
    return _judge_live(story, setbacks)


def _judge_live(story: Story, setbacks: list[Setback]) -> tuple[str, str, str]:
    status = story.status
    if status.suspicion:
        return "bad", "Standing still", _sentence(status.suspicion.summary)
    if status.nodes and status.nodes.waiting:
        return "warn", "Waiting", f"It is waiting for {status.nodes.waiting}."
    # The incidents at the end that the run has not got past.
    ahead = 0
    for setback in reversed(setbacks):
        reached = setback.attempt.stint.step if setback.attempt.stint else status.step
        if status.step > reached or _runs_uncounted(story):
            break
        ahead += 1
    if ahead >= _LOOP:
        return "bad", "Failing repeatedly", f"It has gained no step in {ahead} incidents."
    if ahead:
        return "warn", "Recovering", _sentence(incident_line(setbacks[-1].incident))
    if status.state == "starting":
        return "warn", "Starting", "No rank has started yet."
    if status.progress and status.progress.metrics.get("loss", 0) is None:
        return "bad", "Diverged", "It is running, but its loss is not finite."
    if sum(setback.seconds for setback in setbacks) > _DEAR * story.seconds:
        return "warn", "Running, but losing time", _record(story, setbacks)
    return "good", "Healthy", _record(story, setbacks)


def _runs_uncounted(story: Story) -> bool:
    """Whether a script without the API is at work."""
    progress, attempt = story.status.progress, story.attempts.get(story.status.attempt)
    if not (progress and attempt) or attempt.incident or progress.attempt != attempt.number:
        return False
    return any(group.phase == "running" for group in progress.groups)


def _record(story: Story, setbacks: list[Setback]) -> str:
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


def figures(story: Story, setbacks: list[Setback]) -> Html:
    status, seconds = story.status, story.status.goodput()
    total = status.progress.total if status.progress else None
    cost = sum(setback.seconds for setback in setbacks)
    rank_seconds = sum(it.seconds * it.attempt.world_size for it in setbacks)
    in_ranks = f"{rank_seconds / 3600:,.0f} rank-hours, " if rank_seconds >= 2 * 3600 else ""
    restarts = max(0, len(story.attempts) - 1)
    stored = story.checkpoints[-1][0] if story.checkpoints else None
    age = stored and format_duration(story.seconds - float(story.elapsed(stored)))
    tiles = [
        ("Step", f"{status.step:,}", f"of {total:,}" if total else "")
        if seconds or status.step
        else ("Step", "none", "no step was counted"),
        ("Goodput", f"{seconds.share:.1%}", f"of {format_duration(seconds.total)}")
        if seconds
        else ("Time", format_duration(story.seconds), "in all launches"),
        ("Incidents", f"{len(setbacks):,}", counted(restarts, "restart")),
        (
            "Lost to incidents" if seconds else "Down after incidents",
            format_duration(cost),
            f"{in_ranks}{cost / (story.seconds or 1):.1%} of the time",
        ),
        ("Last checkpoint", "none", "")
        if status.good_step is None
        else (
            "Last checkpoint",
            f"{status.good_step:,}",
            f"{age} ago"
            if age and story.status.is_alive
            else f"{len(story.checkpoints):,} stored in all",
        ),
    ]
    return tag(
        "dl.figures",
        (
            tag("div", tag("dt", name), tag("dd", it), tag("dd.aside", aside))
            for name, it, aside in tiles
        ),
    )


def fixes(problems: list[Problem], ranks: Ranks, listed: set[int]) -> Html | None:
    """`listed` has the attempts whose incidents are on the page."""
    dearest = max((problem.seconds for problem in problems), default=0) or 1
    rows = [_problem(problem, dearest, listed) for problem in problems[:_MOST_PROBLEMS]]
    odd = [
        tag("li", tag("a", who, href="#ranks"), ": ", what)
        for who, what in findings(ranks)[:_MOST_FINDINGS]
    ]
    if not rows and not odd:
        return None
    shown = len(rows) if len(rows) <= _SHOWN_PROBLEMS + 1 else _SHOWN_PROBLEMS
    rest: Content = None
    if lesser := problems[shown:]:
        cost = format_duration(sum(problem.seconds for problem in lesser))
        cut = note(f"The {_MOST_PROBLEMS} dearest are listed.") if problems[len(rows) :] else None
        rest = folded(f"{len(lesser):,} more, which cost {cost}", rows[shown:], cut)
    return join(rows[:shown], rest, tag("ul.findings", odd) if odd else None)


def _problem(problem: Problem, dearest: float, listed: set[int]) -> Html:
    latest, times = problem.latest, len(problem.setbacks)
    summary = text(latest.summary.partition("\n")[0], 240)
    advice = [text(it, 600) for it in latest.advice[:2]]
    if problem.host:
        advice.insert(0, join(tag("b", text(problem.host, 80), " keeps failing: take it out.")))
    cost = tag(
        "div.cost",
        tag("b", format_duration(problem.seconds)),
        tag("svg", chart.block("stall", 0, problem.seconds / dearest)),
        tag("span", counted(times, "incident")),
    )
    about = tag(
        "div",
        tag("h3", badge(latest), link(latest, summary) if latest.attempt in listed else summary),
        tag("p", [(it, " ") for it in advice]) if advice else None,
        note(_where(problem)) if times > 1 or latest.causes else None,
    )
    return tag("div.problem", cost, about)


def _where(problem: Problem) -> Html:
    hosts = culprit_hosts(problem.setbacks).most_common()
    ranks = {rank for setback in problem.setbacks for rank in setback.incident.ranks}
    steps = {setback.incident.step for setback in problem.setbacks}
    named = [f"{host} ({times})" for host, times in hosts[:_MOST_HOSTS]]
    others = f" and {len(hosts) - len(named):,} more" if len(hosts) > len(named) else ""
    culprits = format_ranks(ranks) if len(ranks) <= 8 else counted(len(ranks), "rank")
    facts = [
        f"known cause: {', '.join(problem.latest.causes)}" * bool(problem.latest.causes),
        f"culprits: {culprits} on {', '.join(named)}{others}" if hosts else "no culprit is known",
    ]
    if len(problem.setbacks) > 1 and len(steps) == 1 and None not in steps:
        facts.append(f"always in step {steps.pop():,}")
    return text(" · ".join(filter(None, facts)), 500)
