"""Masks secrets from URLs and the environment in text that is stored, sent or shown."""

import functools
import json
import os
import re
import urllib.parse
from typing import Any

import msgspec

from elaunch.protocol.text import encodable, shorten

MASK = "***"

# A password may contain an @, a slash or a quote. In HTTP, a lone user name is usually a token.
_URL_USER = re.compile(
    r"(?<=://)[^\s/@:]*:(?:[^\s\"']*|[^\s/]*)@|(?:(?<=http://)|(?<=https://))[^\s/]*@"
)
_URL_PASSWORD = re.compile(r"://[^\s/@:]*:([^\s/]+)@")
_URL_QUERY = re.compile(r"(://[^\s?\"']*\?)[^\s\"']+")
_SECRET_NAME = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|_PWD|(API|ACCESS|SECRET|PRIVATE)KEY|CREDENTIALS?"
    r"|AUTHORIZATION|WEBHOOK|CONNECTION_STRING)(_|$)"
)
_PERHAPS_SECRET_NAME = re.compile(r"(^|_)(KEY|AUTH|PASS|PAT|DSN|COOKIE)(_|$)")
_POINTER_NAME = re.compile(r"_(FILE|PATH|DIR|NAME|MODE|TYPE)$")
_PLAIN_WORD = re.compile(r"[a-z_-]{1,15}|[\d.]+")
_SHORTEST_SECRET = 8  # shorter values would appear by chance all over a log
_MARGIN = 2000  # characters read past a cut, so that a secret that spans it is recognised
# Readers rely on these fields, which hold only elaunch's own words. They are never masked, even if
# a secret such as WEBHOOK_ON=finished has the same value.
_OWN_FIELDS = ("state", "kind", "run_id")

_hidden: set[str] = set()


def hide(secret: str) -> None:
    """Make `redact` mask this secret too, in this process."""
    _hidden.add(secret)
    _secrets.cache_clear()


def redact(text: str) -> str:
    """Mask the logins and queries of URLs, and the values of variables with secret-like names."""
    # A script may add variables, so the environment is the cache key. `_data` avoids decoding it.
    for secret in _secrets(tuple(getattr(os.environ, "_data", os.environ).items())):
        text = text.replace(secret, MASK)
    return _URL_QUERY.sub(rf"\1{MASK}", without_logins(text)) if "://" in text else text


def scrubbed(value: Any) -> Any:
    """A copy with every string redacted and encodable. Call it before JSON or YAML escapes them."""
    if isinstance(value, str):
        return redact(encodable(value))
    if isinstance(value, dict):
        return {scrubbed(key): scrubbed(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(scrubbed, value))
    if isinstance(value, msgspec.Struct):
        fields = msgspec.structs.asdict(value).items()
        return type(value)(*(it if name in _OWN_FIELDS else scrubbed(it) for name, it in fields))
    return value


def quote(line: str, most: int) -> str:
    """Redact a log line and then shorten it, for evidence. Only a bounded part of it is read."""
    return shorten(redact(line[: most + _MARGIN]), most)


def quote_end(text: str, most: int) -> str:
    """Like `quote`, but keep the end of the text."""
    start = len(text) - most - _MARGIN
    return (redact(text[start:])[_MARGIN:] if start > 0 else redact(text))[-most:]


def without_logins(text: str) -> str:
    return _URL_USER.sub(f"{MASK}@", text)


@functools.lru_cache(maxsize=1)
def _secrets(_environment: object) -> list[str]:
    """Every spelling of every secret, longest first. The argument is only the cache key."""
    environment = os.environ.copy()
    values = _hidden | {value for name, value in environment.items() if _is_secret(name, value)}
    # A client's error may quote a URL's password by itself.
    for password in _URL_PASSWORD.findall(" ".join([*_hidden, *environment.values()])):
        values |= {password, urllib.parse.unquote(password)}
    # A key of several lines is logged a line at a time.
    lines = {line.strip() for value in values for line in value.splitlines()}
    spellings = {each for it in lines if len(it) >= _SHORTEST_SECRET for each in _spellings(it)}
    return sorted(spellings, key=lambda it: (-len(it), it))


def _spellings(secret: str) -> set[str]:
    """The secret as it is, and as it is escaped in a URL, JSON, a repr and a shell command."""
    raw = os.fsencode(secret)
    return {
        secret,
        *(urllib.parse.quote(raw, safe) for safe in ("", "/")),
        urllib.parse.quote_plus(raw),
        *(json.dumps(secret, ensure_ascii=it)[1:-1] for it in (True, False)),
        repr(secret)[1:-1],
        repr(raw)[2:-1],
        secret.replace("'", "'\"'\"'"),
    }


def _is_secret(name: str, value: str) -> bool:
    name = name.upper()
    if _SECRET_NAME.search(name):
        likely = True
    else:
        likely = bool(_PERHAPS_SECRET_NAME.search(name)) and not _PLAIN_WORD.fullmatch(value)
    return likely and not _POINTER_NAME.search(name) and not _is_path(value)


def _is_path(value: str) -> bool:
    return value.startswith("/") and os.path.exists(value)
