"""Libraries that note their rank as they are imported, in one known place that a rank can mend."""

import os
import sys
from collections.abc import Callable
from typing import Any


def _as_lightning(module: Any) -> int:
    return int(module._get_rank() or 0)


def _as_torchmetrics(module: Any) -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


# Each keeps it in `rank_zero_only.rank`.
_READERS: dict[str, Callable[[Any], int]] = {
    "lightning.fabric.utilities.rank_zero": _as_lightning,
    "lightning_fabric.utilities.rank_zero": _as_lightning,
    "torchmetrics.utilities.prints": _as_torchmetrics,
}


def is_reading() -> bool:
    """Called from within `os.environ`: whether it is one of these that asks."""
    frame: Any = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in (
        "os",
        "collections.abc",
        "_collections_abc",
    ):
        frame = frame.f_back
    names = frame.f_globals
    known = names.get("__name__") in _READERS and hasattr(names.get("rank_zero_only"), "__dict__")
    return known and frame.f_code.co_name in ("_get_rank", "<module>")


def mend() -> None:
    for name, rank_of in _READERS.items():
        module: Any = sys.modules.get(name)
        if hasattr(getattr(module, "rank_zero_only", None), "rank"):
            module.rank_zero_only.rank = rank_of(module)
