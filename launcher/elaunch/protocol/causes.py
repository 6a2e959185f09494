"""Known causes of failure, and the words by which each is recognised."""

from collections.abc import Iterable
from typing import Annotated, Literal

from msgspec import Meta, Struct

Text = Annotated[str, Meta(min_length=1, max_length=2000)]
# Plain words, not patterns: no pattern of a user's can then hold up the reading of a log.
Words = Annotated[str, Meta(min_length=3, max_length=200)]

HOST_OOM = "host-out-of-memory"
XLA_WAITING = "xla-waiting"  # a rank that logs it waits for other ranks


class Cause(Struct, frozen=True, forbid_unknown_fields=True):
    name: Text
    contains: Annotated[tuple[Words, ...], Meta(max_length=50)]
    advice: Text
    kind: Literal["crash", "device", "oom", "rendezvous"] = "crash"
    fatal: bool = False  # a rank that logs it and then stands still will never go on
    secondary: bool = False  # often the result of another rank's trouble
    cleared_by: Annotated[tuple[Words, ...], Meta(max_length=50)] = ()


def matching(causes: Iterable[Cause], text: str) -> list[Cause]:
    return [cause for cause in causes if any(words in text for words in cause.contains)]
