"""A folder whose operations are retried, and fail with one kind of error."""

import errno
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from elaunch.checkpoint.errors import DamagedCheckpoint, StorageError
from elaunch.checkpoint.storage.local import LocalStore
from elaunch.checkpoint.storage.remote import RemoteStore
from elaunch.protocol.errors import UsageError
from elaunch.system.packages import install_hint
from elaunch.system.redaction import redact

T = TypeVar("T")
Batch = Sequence[memoryview]

RETRY_PAUSES = (0.1, 0.5, 2.0)
_LASTING = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.ENOTDIR, errno.EISDIR, errno.EFBIG}


class Store(Protocol):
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
    """Carries an error of the data's source past the retries, which are for the store's."""


@dataclass(frozen=True)
class Folder:
    store: Store
    path: str
    url: str  # for messages: it holds no credentials

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.store, self._at(name), f"{self.url.rstrip('/')}/{name}")

    @property
    def name(self) -> str:
        return self.url.rstrip("/").rpartition("/")[2]

    def entries(self) -> dict[str, int | None]:
        """Each file's size, and None for each folder. A missing folder is empty."""
        return self._retry("list", "", lambda: self.store.entries(self.path))

    def size(self, name: str) -> int | None:
        """None if there is no such file."""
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
        """Publish a file whole or not at all. False if someone else's is already there."""

        def attempt() -> bool:
            try:
                self.store.publish(self._at(name), data, replace=False)
            except FileExistsError:
                # It may be ours, from a try whose answer was lost.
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
            # Back ends raise their own clients' errors, which share no base but Exception.
            except Exception as error:
                if verb == "read" and isinstance(error, FileNotFoundError | EOFError):
                    raise DamagedCheckpoint(f"{name} is missing or cut short") from None
                pause = None if _is_lasting(error) else next(pauses, None)
                if pause is None:
                    reason = getattr(error, "strerror", None) or str(error) or repr(error)
                    where = self / name if name else self
                    # No chained cause: its text may hold credentials.
                    raise StorageError(redact(f"cannot {verb} {where}: {reason}")) from None
                time.sleep(pause)


def _is_lasting(error: Exception) -> bool:
    lasting = isinstance(error, PermissionError | FileNotFoundError | FileExistsError)
    return lasting or getattr(error, "errno", None) in _LASTING


def is_local(url: str) -> bool:
    return "://" not in url


def open_folder(url: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> Folder:
    """A folder from a path or an fsspec URL. Nothing is read or created yet."""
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
