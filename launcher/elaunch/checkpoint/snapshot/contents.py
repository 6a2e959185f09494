"""What a rank says of the bytes that it copied. It lies in the rank's region, after them."""

from collections.abc import Iterable, Iterator
from typing import TypeAlias

import msgspec

from elaunch.checkpoint.boxes import Box
from elaunch.checkpoint.finite import Allowance
from elaunch.checkpoint.manifest import ArrayInfo, Manifest, Origin
from elaunch.checkpoint.nodes import Node

_ALIGNMENT = 64

# Of a replica that another rank copied: the array, the box, a chunk's number and its checksum.
Audit: TypeAlias = tuple[str, Box, int, str]
# In place of the number: a digest of the whole piece, from a device. Every holder gives one.
WHOLE = -1


class Label(msgspec.Struct, frozen=True):
    """What only a node's first rank tells."""

    step: int
    save: int  # its number among the attempt's saves
    origin: Origin
    skipped: list[int]
    allowance: Allowance | None  # None: anything may be non-finite
    rank: int = 0

    def put_on(self, stored: Manifest) -> Manifest:
        return msgspec.structs.replace(
            stored, step=self.step, origin=self.origin, skipped=self.skipped
        )


class Contents(msgspec.Struct, frozen=True):
    shape: msgspec.Raw  # a `replicas.Shape`; equal bytes need not be decoded for each rank
    extras: Node
    own: dict[str, Node]
    private: dict[str, ArrayInfo]
    files: list[list[tuple[str, Box]]]
    common_files: int  # the first of those, which every node has
    label: Label | None


def file_starts(sizes: Iterable[int]) -> Iterator[int]:
    """Where in a region the data of each file begins, and last where all of it ends."""
    offset = 0
    for size in sizes:
        yield offset
        offset += size + -size % _ALIGNMENT
    yield offset
