"""`Folder`, which retries storage operations, and its two back ends: local files and fsspec."""

import contextlib
import errno
import os
import secrets
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from elaunch.checkpoint.errors import DamagedCheckpoint, StorageError, StoreFull
from elaunch.protocol.errors import UsageError
from elaunch.system.packages import install_hint
from elaunch.system.redaction import redact

T = TypeVar("T")
Batch = Sequence[memoryview]

# S3 takes 10,000 parts, so a file can reach 156 GiB; the writer keeps files well below that.
PART_BYTES = 16 << 20
RETRY_PAUSES = (0.1, 0.5, 2.0)
_FULL = {errno.ENOSPC, errno.EDQUOT}
_PERMANENT_ERRORS = {*_FULL, errno.EROFS, errno.ENOTDIR, errno.EISDIR, errno.EFBIG}
_NO_SUPPORT = {errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL}


class Store(Protocol):
    """The operations of one kind of storage. `Folder` adds retries and uniform errors."""

    def entries(self, path: str) -> dict[str, int | None]: ...
    def size(self, path: str) -> int | None: ...
    def is_link(self, path: str) -> bool: ...
    def read(self, path: str) -> bytes: ...
    def read_into(self, path: str, offset: int, buffers: Batch) -> None: ...
    def write(self, path: str, batches: Iterable[Batch]) -> None: ...
    def publish(self, path: str, data: bytes, replace: bool) -> None: ...
    def remove(self, path: str) -> None: ...
    def remove_if_empty(self, path: str) -> None: ...
    def move(self, path: str, destination: str) -> None: ...


class _SourceFailed(Exception):
    """Wraps an error of the data's source, so that it is not retried like an error of the store."""


@dataclass(frozen=True)
class Folder:
    """A folder whose operations are retried, and raise StorageError if they keep failing."""

    store: Store
    path: str
    url: str  # For messages. It holds no credentials.

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.store, self._at(name), f"{self.url.rstrip('/')}/{name}")

    @property
    def name(self) -> str:
        return self.url.rstrip("/").rpartition("/")[2]

    def entries(self) -> dict[str, int | None]:
        """Return each file's size, and None for each subfolder. A missing folder is empty."""
        return self._retry("list", "", lambda: self.store.entries(self.path))

    def size(self, name: str) -> int | None:
        """Return None if there is no such file."""
        return self._retry("look up", name, lambda: self.store.size(self._at(name)))

    def is_link(self) -> bool:
        return self.store.is_link(self.path)

    def read(self, name: str) -> bytes:
        return self._retry("read", name, lambda: self.store.read(self._at(name)))

    def read_if_present(self, name: str) -> bytes | None:
        return None if self.size(name) is None else self.read(name)

    def read_into(self, name: str, offset: int, buffers: Batch) -> None:
        self._retry("read", name, lambda: self.store.read_into(self._at(name), offset, buffers))

    def write(self, name: str, source: Callable[[], Iterable[Batch]]) -> None:
        """Stream a file and sync it. A retry calls `source` again."""

        def batches() -> Iterator[Batch]:
            try:
                yield from source()
            except Exception as error:
                raise _SourceFailed from error

        self._retry("write", name, lambda: self.store.write(self._at(name), batches()))

    def create(self, name: str, data: bytes) -> bool:
        """Create a file atomically. Returns False if another writer's file is already there."""

        def attempt() -> bool:
            try:
                self.store.publish(self._at(name), data, replace=False)
            except FileExistsError:
                # The file may be our own, from an earlier try whose response was lost.
                return self.store.read(self._at(name)) == data
            return True

        return self._retry("write", name, attempt)

    def replace(self, name: str, data: bytes) -> None:
        self._retry("write", name, lambda: self.store.publish(self._at(name), data, replace=True))

    def remove(self, name: str) -> None:
        self._retry("remove", name, lambda: self.store.remove(self._at(name)))

    def remove_if_empty(self) -> None:
        self._retry("remove", "", lambda: self.store.remove_if_empty(self.path))

    def move(self, destination: "Folder") -> None:
        self._retry("move", "", lambda: self.store.move(self.path, destination.path))

    def _at(self, name: str) -> str:
        return f"{self.path.rstrip('/')}/{name}"

    def _retry(self, verb: str, name: str, action: Callable[[], T]) -> T:
        pauses = iter(RETRY_PAUSES)
        while True:
            try:
                return action()
            except _SourceFailed as carrier:
                raise carrier.__cause__ or carrier from None
            # Back ends raise their clients' errors, whose only common base is Exception.
            except Exception as error:
                if verb == "read" and isinstance(error, FileNotFoundError | EOFError):
                    raise DamagedCheckpoint(f"{name} is missing or cut short") from None
                pause = None if _is_permanent(error) else next(pauses, None)
                if pause is None:
                    reason = getattr(error, "strerror", None) or str(error) or repr(error)
                    where = self / name if name else self
                    kind = StoreFull if getattr(error, "errno", None) in _FULL else StorageError
                    # The cause is not chained, because its text may hold credentials.
                    raise kind(redact(f"cannot {verb} {where}: {reason}")) from None
                time.sleep(pause)


def _is_permanent(error: Exception) -> bool:
    permanent = isinstance(error, PermissionError | FileNotFoundError | FileExistsError)
    return permanent or getattr(error, "errno", None) in _PERMANENT_ERRORS


def is_local(url: str) -> bool:
    return "://" not in url


def open_folder(url: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> Folder:
    """Open a folder at a path or an fsspec URL. Nothing is read or created yet."""
    url = os.fspath(url)
    if is_local(url):
        return Folder(LocalStore(), os.path.abspath(os.path.expanduser(url)), url)

    import fsspec
    from fsspec.implementations.local import LocalFileSystem

    try:
        filesystem, path = fsspec.core.url_to_fs(url, **(options or {}))
    except (ImportError, ValueError) as error:
        fix = f" {install_hint('s3')}" if url.startswith("s3") else ""
        raise UsageError(redact(f"cannot use {url}: {error}.{fix}")) from None
    except Exception as error:
        raise StorageError(redact(f"cannot open {url}: {error}")) from None
    local = isinstance(filesystem, LocalFileSystem)
    return Folder(LocalStore() if local else RemoteStore(filesystem), path.rstrip("/"), redact(url))


class LocalStore:
    """Local and shared file systems.

    It uses system calls that fsspec does not offer: fsync, atomic publication and vectored I/O.
    """

    def entries(self, path: str) -> dict[str, int | None]:
        try:
            return {name: self.size(f"{path}/{name}") for name in os.listdir(path)}
        except (FileNotFoundError, NotADirectoryError):
            return {}

    def size(self, path: str) -> int | None:
        try:
            info = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return info.st_size if stat.S_ISREG(info.st_mode) else None

    def is_link(self, path: str) -> bool:
        return os.path.islink(path)

    def read(self, path: str) -> bytes:
        return Path(path).read_bytes()

    def read_into(self, path: str, offset: int, buffers: Sequence[memoryview]) -> None:
        with open(path, "rb", buffering=0) as file:
            transfer(os.preadv, file.fileno(), buffers, offset)

    def write(self, path: str, batches: Iterable[Sequence[memoryview]]) -> None:
        _make_folder(os.path.dirname(path))
        with open(path, "wb", buffering=0) as file:
            offset = 0
            for batch in batches:
                end = transfer(os.pwritev, file.fileno(), batch, offset)
                # This starts the write-back now, so the disk works while we copy and hash.
                os.posix_fadvise(file.fileno(), offset, end - offset, os.POSIX_FADV_DONTNEED)
                offset = end
            os.fsync(file.fileno())
        _sync_folder(os.path.dirname(path))

    def publish(self, path: str, data: bytes, replace: bool) -> None:
        draft = f"{path}.{secrets.token_hex(4)}.draft"
        try:
            self.write(draft, [[memoryview(data)]])
            (os.replace if replace else _link)(draft, path)
        finally:
            self.remove(draft)
        _sync_folder(os.path.dirname(path))

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(path)

    def remove_if_empty(self, path: str) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(path)

    def move(self, path: str, destination: str) -> None:
        _make_folder(os.path.dirname(destination))
        os.rename(path, destination)
        _sync_folder(os.path.dirname(destination))


def transfer(
    call: Callable[[int, list[memoryview], int], int],
    descriptor: int,
    buffers: Sequence[memoryview],
    offset: int,
) -> int:
    """Read or write all buffers, continuing after short transfers. Returns the end offset."""
    rest = [buffer for buffer in buffers if buffer.nbytes]
    while rest:
        moved = call(descriptor, rest, offset)
        if not moved:
            raise EOFError
        offset += moved
        done = 0
        while done < len(rest) and moved >= rest[done].nbytes:
            moved -= rest[done].nbytes
            done += 1
        del rest[:done]
        if moved:
            rest[0] = rest[0][moved:]
    return offset


def _link(draft: str, path: str) -> None:
    """Give the draft its final name, unless that name is taken."""
    try:
        os.link(draft, path)
    except OSError as error:
        if error.errno not in _NO_SUPPORT:
            raise
        # Some FUSE mounts have no hard links. A rename is still atomic, but two creators could
        # race.
        if os.path.exists(path):
            raise FileExistsError(path) from None
        os.rename(draft, path)


def _make_folder(path: str) -> None:
    if os.path.isdir(path):
        return
    _make_folder(os.path.dirname(path))
    try:
        os.mkdir(path)
    except FileExistsError:
        if not os.path.isdir(path):
            raise NotADirectoryError(errno.ENOTDIR, f"{path} is a file") from None
    _sync_folder(os.path.dirname(path))


def _sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _NO_SUPPORT:
            raise
    finally:
        os.close(descriptor)


class RemoteStore:
    """Object stores and all other fsspec back ends."""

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
            # The sizes were checked before reading, so the transfer failed. The file is not
            # damaged.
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
        """Copy all files before removing any, so that an interrupted move loses nothing."""
        names = [name for name, size in self.entries(path).items() if size is not None]
        # The manifest is copied last and removed first, so no incomplete folder looks complete.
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
