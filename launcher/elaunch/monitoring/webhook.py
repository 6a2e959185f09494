"""Posts incidents to a webhook. Its URL is a secret, so no warning contains any part of it."""

import base64
import http.client
import json
import ssl
import threading
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable
from typing import Any, NamedTuple

import elaunch
from elaunch.journal.jsonl import JournalRecord
from elaunch.journal.status import Status
from elaunch.journal.wording import goodput_line, incident_line
from elaunch.protocol import entries
from elaunch.protocol.text import count, printable, shorten
from elaunch.system.background_queue import BackgroundQueue

VERSION = 1

_LONGEST_NAME, _LONGEST_QUOTE = 200, 2000
# Slack treats <...> as a link or mention even in code, and other receivers do so with @name.
_INERT = str.maketrans(
    {"&": "&amp;", "<": "&lt;", ">": "&gt;", "`": "'", "@": "@\N{ZERO WIDTH SPACE}"}
)


def message_of(line: JournalRecord, status: Status) -> dict[str, Any] | None:
    """Return the message for a record that `status` has applied, or None if it needs none."""
    facts: dict[str, Any]
    match entry := line.entry:
        case entries.Incident():
            event, headline = "incident", f"has an incident ({entry.kind})"
            quoted = [incident_line(entry), *entry.details, *entry.advice]
            names = ("kind", "attempt", "step", "ranks", "summary", "advice")
            facts = {name: getattr(entry, name) for name in names}
        case entries.Notice(spike_step=int(step)):
            event, headline, quoted = "spike", f"has a spike at step {step}", [entry.text]
            facts = {"step": step, "warning": entry.text}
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
    """Format users' text as code, so that no markup in it applies."""
    text = f"elaunch: `{_inert(' '.join(name.split()), _LONGEST_NAME)}` {headline}"
    quote = _inert("\n".join(filter(None, quoted)), _LONGEST_QUOTE)
    return f"{text}\n```\n{quote}\n```" if quote else text


def _inert(text: str, most: int) -> str:
    return shorten(printable(text), most).translate(_INERT)


MOST_WAITING = 100

_TIMEOUT = 10.0
_PAUSES = (1.0, 5.0)  # before each retry


class _DeliveryError(NamedTuple):
    reason: str
    may_pass: bool = True


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow a redirect with a GET, and report success for a lost message."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


class Webhook:
    def __init__(self, url: str, warn: Callable[[str], None]) -> None:
        self._url, self._headers = _without_login(url)
        self._headers["Content-Type"] = "application/json"
        self._headers["User-Agent"] = f"elaunch/{elaunch.__version__}"
        self._warn = warn
        self._closing = threading.Event()
        self._queue = BackgroundQueue[bytes](
            "webhook", self._deliver, MOST_WAITING, lambda: self._warn_of("it is too far behind")
        )

    def send(self, message: dict[str, Any]) -> None:
        body = json.dumps(message).encode()
        if message["event"] == "end":
            self._queue.force_put(body)
        else:
            self._queue.put(body)

    def close(self, patience: float) -> None:
        self._closing.set()
        if not self._queue.close(patience):
            self._warn_of("it does not answer")

    def _deliver(self, body: bytes) -> None:
        failure = self._post(body)
        for pause in _PAUSES:
            if failure and failure.may_pass:
                self._closing.wait(pause)
                failure = self._post(body)
        if failure:
            self._warn_of(failure.reason)

    def _post(self, body: bytes) -> _DeliveryError | None:
        try:
            request = urllib.request.Request(self._url, body, self._headers)
            urllib.request.build_opener(_NoRedirects).open(request, timeout=_TIMEOUT).close()
        except urllib.error.HTTPError as error:
            error.close()
            return _DeliveryError(
                f"it answers {error.code}", error.code in (408, 429) or error.code >= 500
            )
        except urllib.error.URLError as error:
            return _DeliveryError(_describe(error.reason))
        except (OSError, http.client.HTTPException, ValueError) as error:
            return _DeliveryError(_describe(error))
        return None

    def _warn_of(self, reason: str) -> None:
        self._warn(f"the webhook has missed a message: {reason}. Check monitor.webhook")


def _without_login(url: str) -> tuple[str, dict[str, str]]:
    """Move the URL's login into a header, because urllib would read it as part of the host."""
    parts = urllib.parse.urlsplit(url)
    if parts.username is None:
        return url, {}
    login = urllib.parse.unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
    bare = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    return bare, {"Authorization": f"Basic {base64.b64encode(login).decode()}"}


def _describe(error: object) -> str:
    """Describe the error without its own text, if that might quote the URL."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return "its certificate is not trusted"
    if isinstance(error, ssl.SSLError):
        return "the TLS handshake fails"
    if isinstance(error, TimeoutError):
        return "it does not answer"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    return "it gives no HTTP answer"
