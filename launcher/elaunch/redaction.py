"""Keeping secrets out of what is stored, sent and shown: those in URLs, and the environment's."""

import functools
import os
import re

from elaunch.text import shorten

MASK = "***"

# A password may hold a slash or an @. Over HTTP, a user's name alone is usually a token.
_URL_USER = re.compile(r"(?<=://)[^\s/@:]*:[^\s\"']*@|(?:(?<=http://)|(?<=https://))[^\s/]*@")
_URL_QUERY = re.compile(r"(://[^\s?\"']*\?)[^\s\"']+")
_SECRET_NAME = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|APIKEY|CREDENTIALS?|WEBHOOK|CONNECTION_STRING)(_|$)"
)
_PERHAPS_SECRET_NAME = re.compile(r"(^|_)(KEY|AUTH|PASS|PAT|DSN|COOKIE)(_|$)")
_POINTER_NAME = re.compile(r"_(FILE|PATH|DIR|NAME|MODE|TYPE)$")
_PLAIN_WORD = re.compile(r"[a-z_-]{1,15}|[\d.]+")
_SHORTEST_SECRET = 8  # shorter values would turn up by chance all over a log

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


def quote(line: str, most: int) -> str:
    """A log's line as evidence. It is cut only after redacting, and from a bounded part."""
    return shorten(redact(line[: most + 2000]), most)


def without_logins(text: str) -> str:
    return _URL_USER.sub(f"{MASK}@", text)


@functools.lru_cache(maxsize=1)
def _secrets(_environment: object) -> list[str]:
    """The longest first."""
    values = _hidden | {value for name, value in os.environ.items() if _is_secret(name, value)}
    # A key of several lines is logged a line at a time.
    lines = {line.strip() for value in values for line in value.splitlines()}
    return sorted((it for it in lines if len(it) >= _SHORTEST_SECRET), key=len, reverse=True)


def _is_secret(name: str, value: str) -> bool:
    name = name.upper()
    if _SECRET_NAME.search(name):
        likely = True
    else:
        likely = bool(_PERHAPS_SECRET_NAME.search(name)) and not _PLAIN_WORD.fullmatch(value)
    return likely and not _POINTER_NAME.search(name) and not _is_path(value)


def _is_path(value: str) -> bool:
    return value.startswith("/") and os.path.exists(value)
