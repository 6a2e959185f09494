"""Percent-encodes arguments that pass through shells whose quoting we do not control."""

import os
from urllib.parse import quote, unquote_to_bytes

OPTION = "--encoded"
_EMPTY = "%00"  # no argument can hold a NUL


def encode(words: list[str]) -> list[str]:
    """Return the arguments unchanged if they are safe, or else encoded after OPTION."""
    encoded = [quote(os.fsencode(word), "/=+:,").replace("~", "%7E") or _EMPTY for word in words]
    return words if encoded == words else [OPTION, *encoded]


def decode(words: list[str]) -> list[str]:
    return [os.fsdecode(unquote_to_bytes(word)).replace("\0", "") for word in words]
