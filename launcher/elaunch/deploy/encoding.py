"""Arguments for a command line that passes through shells which are not ours to quote for."""

import os
from urllib.parse import quote, unquote_to_bytes

OPTION = "--encoded"
_EMPTY = "%00"  # no argument can hold a NUL


def encode(words: list[str]) -> list[str]:
    """Percent-encoded, and only if need be."""
    encoded = [quote(os.fsencode(word), "/=+:,").replace("~", "%7E") or _EMPTY for word in words]
    return words if encoded == words else [OPTION, *encoded]


def decode(words: list[str]) -> list[str]:
    return [os.fsdecode(unquote_to_bytes(word)).replace("\0", "") for word in words]
