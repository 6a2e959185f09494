"""Where a module lies and whose it is, found without importing anything."""

import importlib.machinery
import importlib.util
import re
import sys
import sysconfig
from pathlib import Path

import elaunch

_INSTALLED = re.compile(r"/(site|dist)-packages/")
_ELAUNCH = f"{Path(elaunch.__file__).parent}/"
_STANDARD = f"{sysconfig.get_path('stdlib')}/"


def file_of(name: str) -> str | None:
    """A namespace package's is its folder. None if it has none, or does not exist."""
    top, *rest = name.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return None
    for part in rest:
        folders = spec and spec.submodule_search_locations
        spec = importlib.machinery.PathFinder.find_spec(part, list(folders)) if folders else None
    if spec is None:
        return None
    return (
        spec.origin
        if spec.has_location
        else next(iter(spec.submodule_search_locations or ()), None)
    )


def is_standard(name: str) -> bool:
    file = file_of(top := name.partition(".")[0])
    return top in sys.stdlib_module_names and not (file and is_own(file))


def is_own(file: str) -> bool:
    """The user's code, which may be edited between attempts. A recipe counts as theirs."""
    if file.startswith(_ELAUNCH):
        return file.startswith(f"{_ELAUNCH}recipes/")
    return not (_INSTALLED.search(file) or file.startswith(_STANDARD))
