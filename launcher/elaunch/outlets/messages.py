"""What the webhook is told. Fields may be added; any other change needs a new version."""

from typing import Any

from elaunch import entries
from elaunch.journal import Line
from elaunch.report.status import Status
from elaunch.report.wording import goodput_line, incident_line
from elaunch.text import count, printable, shorten

VERSION = 1

_LONGEST_NAME, _LONGEST_QUOTE = 200, 2000
# Slack reads <...> as a link or a mention even in code, and other receivers read @name so.
_INERT = str.maketrans(
    {"&": "&amp;", "<": "&lt;", ">": "&gt;", "`": "'", "@": "@\N{ZERO WIDTH SPACE}"}
)


def message_of(line: Line, status: Status) -> dict[str, Any] | None:
    """`status` has taken the line in. None if the line is no news for a webhook."""
    facts: dict[str, Any]
    match entry := line.entry:
        case entries.Incident():
            event, headline = "incident", f"has an incident ({entry.kind})"
            quoted = [incident_line(entry), *entry.details, *entry.advice]
            names = ("kind", "attempt", "step", "ranks", "summary", "advice")
            facts = {name: getattr(entry, name) for name in names}
        case entries.Ended():
            event, seconds = "end", status.goodput()
            verb = "has" if entry.state in ("finished", "failed") else "was"
            incidents = count(len(status.incidents), "incident")
            headline = f"{verb} {entry.state} at step {status.step}, with {incidents}"
            quoted = [entry.reason, goodput_line(seconds) if seconds else ""]
            facts = {
                "state": entry.state,
                "exit_code": entry.exit_code,
                "reason": entry.reason,
                "step": status.step,
                "good_step": status.good_step,
                "incidents": len(status.incidents),
                "goodput": round(seconds.share, 4) if seconds else None,
            }
        case _:
            return None
    assert status.launch
    return {
        "version": VERSION,
        "event": event,
        "time": line.time,
        "text": _text(status.launch.name, headline, quoted),
        "run": {"name": status.launch.name, "id": status.launch.run_id, "host": status.launch.host},
        event: facts,
    }


def _text(name: str, headline: str, quoted: list[str]) -> str:
    """Users' text stands as code, where no markup applies."""
    text = f"elaunch: `{_inert(' '.join(name.split()), _LONGEST_NAME)}` {headline}"
    quote = _inert("\n".join(filter(None, quoted)), _LONGEST_QUOTE)
    return f"{text}\n```\n{quote}\n```" if quote else text


def _inert(text: str, most: int) -> str:
    return shorten(printable(text), most).translate(_INERT)
