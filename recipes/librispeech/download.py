"""Download a split with progress, resume and a checksum, and unpack it into the cache."""

import hashlib
import shutil
import tarfile
import time
from collections.abc import Iterator
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from urllib.request import Request, urlopen

from elaunch import UsageError
from elaunch.recipes.common.cache import make_once

from .catalog import Archive

CHUNK_BYTES = 1 << 20
SECONDS_BETWEEN_REPORTS = 5
SOCKET_TIMEOUT_SECONDS = 30
TRIES_WITHOUT_PROGRESS = 3


class _TransferError(Exception):
    """The network's or the server's failure, as opposed to the disk's."""


def fetch(archive: Archive, mirror: str, cache: Path) -> Path:
    """The split's folder in the cache, downloaded first unless it is already there."""
    url = f"{mirror.rstrip('/')}/{archive.resource}/{archive.split}.tar.gz"
    partial = cache / f"{archive.split}.tar.gz.partial"

    def fill(folder: Path) -> None:
        _download(url, archive, partial)
        print(f"checking and unpacking {archive.split}", flush=True)
        _verify(url, archive, partial)
        _unpack(partial, archive.split, folder)

    folder = make_once(cache / "LibriSpeech" / archive.split, fill)
    if partial.exists():  # kept until now, so that a kill while unpacking costs no download
        partial.unlink(missing_ok=True)
    return folder


def _download(url: str, archive: Archive, partial: Path) -> None:
    partial.touch()
    furthest = partial.stat().st_size
    failed_tries = 0
    while furthest < archive.size:
        try:
            _transfer(url, archive, partial)
            reason = f"the server's file ended before the expected {archive.size:,} bytes"
        except _TransferError as error:
            reason = str(error)
        reached = partial.stat().st_size
        failed_tries = 0 if reached > furthest else failed_tries + 1
        furthest = max(furthest, reached)
        if failed_tries == TRIES_WITHOUT_PROGRESS:
            raise UsageError(
                f"cannot download {url}: {reason}. The same command continues where this stopped. "
                "Or choose another recipe.mirror, or give a copy with recipe.data=FOLDER."
            )


def _transfer(url: str, archive: Archive, partial: Path) -> None:
    """Append everything that one connection delivers to the partial file."""
    next_report = time.monotonic()
    with partial.open("ab") as file:
        for offset, chunk in _receive(url, start=file.tell()):
            if offset < file.tell():  # this server cannot resume, and has started over
                file.seek(offset)
                file.truncate()
            file.write(chunk)
            done = file.tell()
            if time.monotonic() >= next_report or done == archive.size:
                next_report = time.monotonic() + SECONDS_BETWEEN_REPORTS
                amount = f"{done / 1e6:,.0f} of {archive.size / 1e6:,.0f} MB"
                print(
                    f"downloading {archive.split}: {amount} ({done / archive.size:.0%})", flush=True
                )
            if done > archive.size:  # it is some other file, as its checksum will show
                return


def _receive(url: str, start: int) -> Iterator[tuple[int, bytes]]:
    """The remote file's chunks and their offsets, from `start` if the server allows it."""
    request = Request(url, headers={"Range": f"bytes={start}-"} if start else {})
    try:
        with urlopen(request, timeout=SOCKET_TIMEOUT_SECONDS) as response:
            offset = start if response.status == HTTPStatus.PARTIAL_CONTENT else 0
            while chunk := response.read1(CHUNK_BYTES):
                yield offset, chunk
                offset += len(chunk)
    except (OSError, HTTPException, ValueError) as error:
        raise _TransferError(str(error)) from error


def _verify(url: str, archive: Archive, partial: Path) -> None:
    digest = hashlib.md5(usedforsecurity=False)
    with partial.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            digest.update(chunk)
    if digest.hexdigest() != archive.md5:
        partial.unlink()
        raise UsageError(
            f"the download from {url} has the MD5 checksum {digest.hexdigest()}, not {archive.md5},"
            " so it was deleted. Run the command again, or choose another recipe.mirror."
        )


def _unpack(packed: Path, split: str, folder: Path) -> None:
    """Copy out the split's regular files. No link is made, and nothing lands outside `folder`."""
    prefix = PurePosixPath("LibriSpeech", split)
    with tarfile.open(packed, "r|gz") as tar:
        for member in tar:
            name = PurePosixPath(member.name)
            wanted = member.isfile() and prefix in name.parents and ".." not in name.parts
            if wanted and (source := tar.extractfile(member)):
                target = folder / name.relative_to(prefix)
                target.parent.mkdir(parents=True, exist_ok=True)
                with target.open("wb") as file:
                    shutil.copyfileobj(source, file)
