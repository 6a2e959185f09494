"""A cache of folders that are made once and shared by all ranks and runs. It is kill-safe."""

import fcntl
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from elaunch import UsageError

_ADVICE = "Choose another place with recipe.cache=FOLDER."


def cache_folder(chosen: str | None, name: str) -> Path:
    """The folder `name` in `recipe.cache`, or in the user's cache if that is not set."""
    if chosen:
        return Path(chosen).expanduser() / name
    user_cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(user_cache) / "elaunch" / name


def check_writable(cache: Path) -> None:
    """Raise UsageError unless the folder could be created and written. Creates nothing."""
    nearest = next(path for path in (cache, *cache.absolute().parents) if os.path.lexists(path))
    if not (os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)):
        raise UsageError(
            f"cannot keep data in {cache}: {nearest} is not a writable folder. {_ADVICE}"
        )


def make_once(folder: Path, fill: Callable[[Path], None]) -> Path:
    """Return `folder`, first making it with `fill` if it does not exist.

    `fill` writes into a draft folder that is then renamed, so `folder` is complete or absent.
    The kernel frees the lock of a killed process, and the next caller starts a new draft.
    """
    if folder.is_dir():
        return folder
    draft = folder.with_name(f".{folder.name}.draft")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_name(f".{folder.name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.is_dir():
                shutil.rmtree(draft, ignore_errors=True)
                draft.mkdir()
                try:
                    fill(draft)
                    draft.rename(folder)
                finally:
                    shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        raise UsageError(f"cannot write {folder}: {error.strerror or error}. {_ADVICE}") from None
    return folder
