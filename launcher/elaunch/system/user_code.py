"""Tells the user's own files from installed ones."""

import re
import sysconfig
from pathlib import Path

import elaunch

_INSTALLED = re.compile(r"/(site|dist)-packages/")
_ELAUNCH = f"{Path(elaunch.__file__).parent}/"
_STANDARD = f"{sysconfig.get_path('stdlib')}/"


def is_user_code(file: str) -> bool:
    """Whether the file is the user's, who may edit it between attempts. Recipes count as theirs."""
    if file.startswith(_ELAUNCH):
        return file.startswith(f"{_ELAUNCH}recipes/")
    return not (_INSTALLED.search(file) or file.startswith(_STANDARD))
