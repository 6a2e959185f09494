"""The code that adapts a worker to torch or JAX.

The rest of the code reaches a framework through `Framework`, and the checkpoint engine through
`checkpoint.plugins`. Nothing imports a framework before the script does.
"""

import functools
import importlib
import sys
from typing import TYPE_CHECKING

from elaunch.checkpoint.plugins import FRAMEWORKS as NAMES

if TYPE_CHECKING:
    from elaunch.frameworks.interface import Framework

__all__ = ["NAMES", "every", "get", "imported"]


@functools.cache
def get(name: str) -> "Framework":
    framework: Framework = importlib.import_module(f"{__name__}.{name}.runtime").FRAMEWORK
    return framework


def every() -> "list[Framework]":
    return [get(name) for name in NAMES]


def imported() -> "list[Framework]":
    """The frameworks that this process has imported."""
    return [get(name) for name in NAMES if sys.modules.get(name)]
