"""What a node has of a sealed snapshot, in a memory file: an index, and the files' bytes."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import msgspec

from elaunch.checkpoint.boxes import Box
from elaunch.checkpoint.finite import AllowedNonFinite
from elaunch.checkpoint.manifest import ArrayInfo, Manifest, Origin
from elaunch.checkpoint.storage import Folder, transfer
from elaunch.checkpoint.tree_nodes import Node

Read = Callable[[str, int, Sequence[memoryview]], None]  # a file, from an offset, into buffers

BACKUP_DATA_OFFSET = 1 << 30  # where the data lies in a copy's memory file
_ALIGNMENT = 64


class SnapshotMetadata(msgspec.Struct, frozen=True):
    """What only a node's first rank tells."""

    step: int
    save: int  # its number among the attempt's saves
    origin: Origin
    skipped: list[int]
    allowed_non_finite: AllowedNonFinite | None  # None: anything may be non-finite
    rank: int = 0

    def apply_to(self, stored: Manifest) -> Manifest:
        return msgspec.structs.replace(
            stored, step=self.step, origin=self.origin, skipped=self.skipped
        )


class RegionContents(msgspec.Struct, frozen=True):
    structure: msgspec.Raw  # a `replicas.Shape`; equal bytes need not be decoded for each rank
    extras: Node
    per_rank: dict[str, Node]
    private: dict[str, ArrayInfo]
    files: list[list[tuple[str, Box]]]
    common_files: int  # the first of those, which every node has
    metadata: SnapshotMetadata | None


def file_starts(sizes: Iterable[int]) -> Iterator[int]:
    """Where in a region the data of each file begins, and last where all of it ends."""
    offset = 0
    for size in sizes:
        yield offset
        offset += size + -size % _ALIGNMENT
    yield offset


class ImageFile(msgspec.Struct, frozen=True):
    """One data file: its header, and where in the memory file the rest of it lies."""

    header: bytes
    offset: int
    size: int  # with the header
    is_own: bool  # otherwise every node has it


class Image(msgspec.Struct, frozen=True):
    files: dict[str, ImageFile]
    own: bytes  # a catalog
    common: bytes | None  # a catalog; None in the copy of another node's own files
    digest: str = ""  # of all that should be the same on every node


@dataclass(frozen=True)
class OpenImage:
    descriptor: int
    image: Image

    def read(self, name: str, offset: int, buffers: Sequence[memoryview]) -> None:
        """A header is read by itself."""
        file = self.image.files[name]
        if offset < len(file.header):
            buffers[0][:] = file.header
        else:
            transfer(os.preadv, self.descriptor, buffers, file.offset + offset - len(file.header))

    def make_backup(self, limit: int) -> tuple[bytes, bytes] | None:
        """The index and the data of an image of just the own files, unless they are too large."""
        own = {name: file for name, file in self.image.files.items() if file.is_own}
        if len(self.image.own) + sum(file.size for file in own.values()) > limit:
            return None
        data, files = bytearray(), {}
        for name, file in own.items():
            files[name] = msgspec.structs.replace(file, offset=BACKUP_DATA_OFFSET + len(data))
            data += os.pread(self.descriptor, file.size - len(file.header), file.offset)
        return msgspec.msgpack.encode(Image(files, self.image.own, None)), bytes(data)


def write_index(descriptor: int, image: Image) -> int:
    """The index lies at the start of the memory file. Returns its size."""
    return transfer(os.pwritev, descriptor, [memoryview(msgspec.msgpack.encode(image))], 0)


def open_image(descriptor: int, index_size: int) -> OpenImage:
    """Raises ValueError if the memory has been given up."""
    index = os.pread(descriptor, index_size, 0)
    return OpenImage(descriptor, msgspec.msgpack.decode(index, type=Image))


def folder_of(read: Read) -> Folder:
    return Folder(_ReadOnlyStore(read), "", "memory")


class _ReadOnlyStore:
    def __init__(self, read: Read) -> None:
        self._read = read

    def read_into(self, path: str, offset: int, buffers: Sequence[memoryview]) -> None:
        self._read(path.lstrip("/"), offset, buffers)

    def __getattr__(self, operation: str) -> Any:
        def refuse(*_: object, **__: object) -> NoReturn:
            raise PermissionError(f"a snapshot's files can only be read; it has no {operation}")

        return refuse
