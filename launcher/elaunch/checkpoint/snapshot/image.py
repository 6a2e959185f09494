"""A sealed snapshot, seen as a checkpoint's folder."""

import os
from collections.abc import Sequence
from typing import Any, NoReturn

import msgspec

from elaunch.checkpoint import manifest
from elaunch.checkpoint.storage import Folder
from elaunch.checkpoint.storage.local import transfer


class Stretch(msgspec.Struct, frozen=True):
    """One data file: its header, and where in the memory file the rest of it lies."""

    header: bytes
    offset: int


class Image(msgspec.Struct, frozen=True):
    manifest: bytes
    files: dict[str, Stretch]
    save: int  # the number in the files' names


def write_index(descriptor: int, image: Image) -> int:
    """The index lies at the start of the memory file. Returns its size."""
    return transfer(os.pwritev, descriptor, [memoryview(msgspec.msgpack.encode(image))], 0)


def read_index(descriptor: int, size: int) -> Image:
    """Raises ValueError if the memory has been given up."""
    return msgspec.msgpack.decode(os.pread(descriptor, size, 0), type=Image)


def folder_of(descriptor: int, image: Image) -> Folder:
    return Folder(_MemoryStore(descriptor, image), "", "memory")


class _MemoryStore:
    def __init__(self, descriptor: int, image: Image) -> None:
        self._descriptor, self._image = descriptor, image

    def size(self, path: str) -> int | None:
        return len(self._image.manifest) if path == f"/{manifest.NAME}" else None

    def read(self, path: str) -> bytes:
        return self._image.manifest

    def read_into(self, path: str, offset: int, buffers: Sequence[memoryview]) -> None:
        """A header is read by itself."""
        file = self._image.files[path.lstrip("/")]
        if offset < len(file.header):
            buffers[0][:] = file.header
        else:
            transfer(os.preadv, self._descriptor, buffers, file.offset + offset - len(file.header))

    def __getattr__(self, operation: str) -> Any:
        def refuse(*_: object, **__: object) -> NoReturn:
            raise PermissionError(f"a snapshot can only be read; it has no {operation}")

        return refuse
