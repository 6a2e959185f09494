"""Messages in order and once each, over calls that may fail, overtake each other or be repeated.

Each call carries all that has not been acknowledged, so none can arrive before an earlier one.
"""

import collections
from typing import Generic, NamedTuple, TypeVar

Out = TypeVar("Out")
In = TypeVar("In")


class Parcel(NamedTuple, Generic[Out]):
    first: int  # the number of its first message
    messages: list[Out]
    received: int  # how many its sender has had from the other end


class Line(Generic[Out, In]):
    """One end. It does no I/O, and reads no clock."""

    def __init__(self, now: float = 0.0) -> None:
        self.in_touch = now  # the other end has had a message that was put at this time
        self._unacknowledged: collections.deque[tuple[Out, float]] = collections.deque()
        self._acknowledged = self._received = 0

    @property
    def has_mail(self) -> bool:
        return bool(self._unacknowledged)

    def put(self, message: Out, now: float = 0.0) -> None:
        self._unacknowledged.append((message, now))

    def parcel(self) -> Parcel[Out]:
        messages = [message for message, _ in self._unacknowledged]
        return Parcel(self._acknowledged, messages, self._received)

    def open(self, parcel: Parcel[In]) -> list[In]:
        """The messages that are new."""
        while self._acknowledged < parcel.received:
            self.in_touch = self._unacknowledged.popleft()[1]
            self._acknowledged += 1
        new = parcel.messages[self._received - parcel.first :]
        self._received += len(new)
        return new
