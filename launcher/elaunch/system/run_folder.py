"""The paths in a run folder other than the journal's, and the lock that a live launch holds."""

import fcntl
import os
import struct
from pathlib import Path

CHECKPOINTS = "checkpoints"  # unless checkpoint.url is given
CONFIG = "resolved-config.yaml"
LOGS = "logs"
LAUNCHER_LOG = f"{LOGS}/launcher.log"

_LOCK = "launcher.lock"
_WHOLE_FILE = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)


def logs_of(run_dir: Path, attempt: int) -> Path:
    return run_dir / LOGS / f"attempt-{attempt}"


def log_of(run_dir: Path, attempt: int, rank: int) -> Path:
    return logs_of(run_dir, attempt) / f"rank-{rank}.log"


def parent_log_of(run_dir: Path, attempt: int, worker: int) -> Path:
    """The log of a worker from the time when it has started ranks of its own."""
    return logs_of(run_dir, attempt) / f"parent-{worker}.log"


def lock(run_dir: Path) -> int | None:
    """Lock the run folder until the returned descriptor is closed. None if it is already locked."""
    descriptor = os.open(run_dir / _LOCK, os.O_RDWR | os.O_CREAT, 0o644)
    try:
        # Unlike flock, this kind of lock can be tested without being taken.
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _WHOLE_FILE)
    except (BlockingIOError, PermissionError):
        os.close(descriptor)
        return None
    return descriptor


def is_locked(run_dir: Path) -> bool:
    try:
        with (run_dir / _LOCK).open("rb") as file:
            holder = fcntl.fcntl(file, fcntl.F_OFD_GETLK, _WHOLE_FILE)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return bool(struct.unpack_from("h", holder)[0] != fcntl.F_UNLCK)
