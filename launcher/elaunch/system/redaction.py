"""Keeping secrets out of what is stored, sent and shown: those in URLs, and the environment's."""

import functools
import json
import os
import re
import urllib.parse
from typing import Any

import msgspec

from elaunch.protocol.text import encodable, shorten

MASK = "***"

# A password may hold an @, and a slash or a quote. Over HTTP, a name alone is usually a token.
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
_SHORTEST_SECRET = 8  # shorter values would turn up by chance all over a log
_MARGIN = 2000  # beyond a cut, so that a secret that lies across it is still known
# Fields that hold only our own words, on which readers rely. WEBHOOK_ON=finished must not mask one.
_OWN_FIELDS = ("state", "kind", "run_id")

_hidden: set[str] = set()


def hide(secret: str) -> None:
    """From now on, this process's `redact` masks this too."""
    _hidden.add(secret)
    _secrets.cache_clear()


def redact(text: str) -> str:
    """Mask URLs' logins and queries, and the values of variables that are named as secrets."""
    # A script may add to its environment. Listing that decodes each entry, unlike its own dict.
    for secret in _secrets(tuple(getattr(os.environ, "_data", os.environ).items())):
        text = text.replace(secret, MASK)
    return _URL_QUERY.sub(rf"\1{MASK}", without_logins(text)) if "://" in text else text


def scrubbed(value: Any) -> Any:
    """With each string in it redacted and encodable, before a format quotes or folds it."""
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
    """A log's line as evidence. It is cut only after redacting, and from a bounded part."""
    return shorten(redact(line[: most + _MARGIN]), most)


def quote_end(text: str, most: int) -> str:
    """As `quote`, but it keeps the end."""
    start = len(text) - most - _MARGIN
    return (redact(text[start:])[_MARGIN:] if start > 0 else redact(text))[-most:]


def without_logins(text: str) -> str:
    return _URL_USER.sub(f"{MASK}@", text)


@functools.lru_cache(maxsize=1)
def _secrets(_environment: object) -> list[str]:
    """The longest first."""
    environment = os.environ.copy()
    values = _hidden | {value for name, value in environment.items() if _is_secret(name, value)}
    # A client's error may quote a URL's password by itself.
    for password in _URL_PASSWORD.findall(" ".join([*_hidden, *environment.values()])):
        values |= {password, urllib.parse.unquote(password)}
    # A key of several lines is logged a line at a time.
    lines = {line.strip() for value in values for line in value.splitlines()}
    spelt = {each for it in lines if len(it) >= _SHORTEST_SECRET for each in _spellings(it)}
    return sorted(spelt, key=lambda it: (-len(it), it))


def _spellings(secret: str) -> set[str]:
    """As it is, and as a URL, JSON, a repr and a shell command have it."""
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
