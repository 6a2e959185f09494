"""Tells the user's own files from installed ones, and whether either has changed."""

import os
import re
import sys
import sysconfig
from pathlib import Path

import elaunch

_INSTALLED = re.compile(r"/(site|dist)-packages/")
_ELAUNCH = f"{Path(elaunch.__file__).parent}/"
_STANDARD = f"{sysconfig.get_path('stdlib')}/"

FileStamp = tuple[int, ...] | None  # None if the file is missing


def is_user_code(file: str) -> bool:
    """Whether the file is the user's, who may edit it between attempts. Recipes count as theirs."""
    if file.startswith(_ELAUNCH):
        return file.startswith(f"{_ELAUNCH}recipes/")
    return not (_INSTALLED.search(file) or file.startswith(_STANDARD))


def installed_folders() -> list[str]:
    """Installing a package changes the modification time of the one that it goes into."""
    return [path for path in sys.path if not is_user_code(f"{path}/")]


def stamp_of(file: str) -> FileStamp:
    """The time and size alone would miss a `cp -p`, and a link that now leads to a similar file."""
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ctime_ns, status.st_ino
