"""Local and shared file systems, through the system calls that fsspec has no words for:
fsync, atomic publication and vectored I/O."""

import contextlib
import errno
import os
import secrets
import stat
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

_NO_SUPPORT = {errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL}


class LocalStore:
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
    """Read or write all of the buffers, through short counts. Returns the offset after them."""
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
    """Give the draft its name, unless that is taken."""
    try:
        os.link(draft, path)
    except OSError as error:
        if error.errno not in _NO_SUPPORT:
            raise
        # Some FUSE mounts have no hard links. This is still atomic, but two creators could race.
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
