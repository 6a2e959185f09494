"""Turns a missing library, and a library's own errors, into messages for the user."""

import contextlib
import importlib
import os
from collections.abc import Iterator

from elaunch.checkpoint.errors import CheckpointError
from elaunch.protocol.errors import UsageError
from elaunch.system.packages import install_hint

_MODULES = {"safetensors": "safetensors", "torch": "torch", "orbax": "orbax.checkpoint"}


def require(extra: str, purpose: str) -> None:
    if extra == "orbax":
        # JAX would otherwise reserve the accelerators, which a job may be using.
        os.environ.setdefault("JAX_PLATFORMS", "cpu")
    try:
        importlib.import_module(_MODULES[extra])
    except ImportError as error:
        raise UsageError(
            f"{purpose} needs {_MODULES[extra]} ({error}). {install_hint(extra)}"
        ) from None


@contextlib.contextmanager
def reading(source: object) -> Iterator[None]:
    """The libraries report a damaged file with errors whose only common base is Exception."""
    try:
        yield
    except (UsageError, CheckpointError):
        raise
    except Exception as error:
        raise UsageError(
            f"cannot read {source}: {summary(error)}. "
            "If it is truncated or damaged, copy or download it again"
        ) from None


def summary(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return first_line[:300].rstrip(".") or type(error).__name__
