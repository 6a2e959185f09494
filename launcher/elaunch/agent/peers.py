"""What an agent may ask of another node's."""

from typing import Protocol


class Peers(Protocol):
    """Each raises ConnectionError if the other agent does not answer in time."""

    def ping(self, node: int) -> None: ...

    def read(self, node: int, file: str, offset: int, size: int) -> bytes | None:
        """Of a snapshot. None if the node does not have the file."""

    def leave_copy(self, node: int, attempt: int, step: int, index: bytes, data: bytes) -> bool:
        """Whether it is kept."""
