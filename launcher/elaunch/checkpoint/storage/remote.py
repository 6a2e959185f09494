"""Object stores and every other fsspec back end."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

# S3 takes 10,000 parts, so a file can reach 156 GiB; the writer keeps files well below that.
PART_BYTES = 16 << 20


class RemoteStore:
    def __init__(self, filesystem: Any) -> None:
        self._fs = filesystem
        # The asynchronous back ends are object stores, where the calls for folders act on buckets.
        self._has_folders = not filesystem.async_impl

    def entries(self, path: str) -> dict[str, int | None]:
        self._fs.invalidate_cache()
        try:
            listing = self._fs.ls(path, detail=True)
        except FileNotFoundError:
            return {}
        sizes = {entry["name"].rstrip("/"): _file_size(entry) for entry in listing}
        return {name.rpartition("/")[2]: size for name, size in sizes.items() if name != path}

    def size(self, path: str) -> int | None:
        self._fs.invalidate_cache()
        try:
            return _file_size(self._fs.info(path))
        except FileNotFoundError:
            return None

    def is_link(self, path: str) -> bool:
        return False

    def read(self, path: str) -> bytes:
        return bytes(self._fs.cat_file(path))

    def read_into(self, path: str, offset: int, buffers: Sequence[memoryview]) -> None:
        size = sum(buffer.nbytes for buffer in buffers)
        data = memoryview(self._fs.cat_file(path, start=offset, end=offset + size))
        if data.nbytes != size:
            # Sizes were checked before reading, so this is the transfer's fault, not damage.
            raise ConnectionError(f"asked for {size} bytes and got {data.nbytes}")
        for buffer in buffers:
            buffer[:], data = data[: buffer.nbytes], data[buffer.nbytes :]

    def write(self, path: str, batches: Iterable[Sequence[memoryview]]) -> None:
        self._make_parent(path)
        file = self._fs.open(path, "wb", block_size=PART_BYTES)
        try:
            for batch in batches:
                for buffer in batch:
                    file.write(buffer)
            file.close()
        except BaseException:
            # Closing would commit the partial file, and an open upload is billed until aborted.
            with contextlib.suppress(Exception):
                file.discard()
            with contextlib.suppress(AttributeError):
                file.closed = True
            raise

    def publish(self, path: str, data: bytes, replace: bool) -> None:
        self._make_parent(path)
        # Not every back end honours "create", and those that do refuse with errors of their own.
        if not replace and self.size(path) is not None:
            raise FileExistsError(path)
        try:
            self._fs.pipe_file(path, data, mode="overwrite" if replace else "create")
        except OSError:
            if not replace and self.size(path) is not None:
                raise FileExistsError(path) from None
            raise

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._fs.rm_file(path)

    def remove_if_empty(self, path: str) -> None:
        if self._has_folders:
            with contextlib.suppress(OSError):
                self._fs.rmdir(path)

    def move(self, path: str, destination: str) -> None:
        """Copy all, then remove all: a move that is cut short loses nothing."""
        names = [name for name, size in self.entries(path).items() if size is not None]
        # The manifest arrives last and leaves first, so neither folder looks whole when it is not.
        names.sort(key=lambda name: name.endswith(".json"))
        for name in names:
            self._make_parent(f"{destination}/{name}")
            self._fs.cp_file(f"{path}/{name}", f"{destination}/{name}")
        for name in reversed(names):
            self.remove(f"{path}/{name}")
        self.remove_if_empty(path)

    def _make_parent(self, path: str) -> None:
        if self._has_folders:
            self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)


def _file_size(entry: dict[str, Any]) -> int | None:
    return int(entry["size"]) if entry["type"] == "file" else None
