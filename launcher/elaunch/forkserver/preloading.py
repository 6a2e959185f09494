"""Importing a module for ranks that are yet to be forked, and seeing whether that was safe."""

import contextlib
import importlib
import os
import random
import re
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from elaunch import frameworks
from elaunch.forkserver import leading_imports, reseeding
from elaunch.forkserver.import_recorder import ImportContext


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


_PER_RANK = re.compile(
    r"((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|JAX_COORDINATOR_ADDRESS"
    r"|TORCHELASTIC_\w+|ROLE_NAME"
)
# Reads from C cannot be seen. These are the variables that libraries read there as they load.
# Those of NCCL and the flight recorder, which elaunch sets too, are read as a group is made.
_READ_NATIVELY = re.compile(
    r"(G?OMP|KMP|MKL|OPENBLAS|NUMEXPR|ATEN|(PY)?TORCH|TF|GLOG)_(?!HOME|NCCL_|FR_)"
)
_SHAREABLE = re.compile(r"/dev/(u?random|null)|/proc/")
_HARMLESS_THREADS = ("jemalloc_bg_thd",)


class Unsafe(Exception):
    """This process must never be forked from. The message says what the import did."""


class HalfImported(Exception):
    """The import failed here and left parts behind. In a rank it may well succeed."""


def preload(name: str, context: ImportContext) -> None:
    """What the import itself changes in the environment stays; what the script had, does not."""
    if native := sorted(filter(_READ_NATIVELY.match, context.unknown)):
        raise Unsafe(f"may read {native[0]}, which the script computes")
    if context.folder is None:
        raise Unsafe("may depend on the working directory, which the script computes")
    known, handles, python_stream = set(sys.modules), _handles(), random.getstate()
    failing = contextlib.suppress(Exception, SystemExit)
    try:
        with (
            _as_the_script_had_it(context),
            reseeding.noting_unseeded(),
            _reads() as read,
            failing,
        ):
            importlib.import_module(name)
    except reseeding.AlreadyDrawn:
        raise Unsafe("draws from an unseeded generator") from None
    if name not in sys.modules and any(each.startswith(f"{name}.") for each in sys.modules):
        raise HalfImported
    if asked := sorted({*filter(_PER_RANK.fullmatch, read), *read & context.unknown}):
        raise Unsafe(f"reads {asked[0]}, which may differ between ranks or attempts")
    if _is_seeded(python_stream):
        raise Unsafe("seeds a global random stream")
    for new in sys.modules.keys() - known:
        file = getattr(sys.modules[new], "__dict__", {}).get("__file__")
        if (
            isinstance(file, str)
            and os.path.isabs(file)
            and leading_imports.is_own(file)
            and os.path.exists(file)
        ):
            raise Unsafe(f"imports {file}, which is not an installed module")
    if opened := _handles() - handles:
        raise Unsafe(f"opens {min(opened)[1]} and keeps it open")
    for framework in frameworks.imported():
        if hazard := framework.fork_hazard():
            raise Unsafe(hazard)
    if _has_threads():
        raise Unsafe("starts a thread")


@contextlib.contextmanager
def _as_the_script_had_it(context: ImportContext) -> Iterator[None]:
    variables = {name: os.environ.get(name) for name in context.variables}
    path = list(sys.path)
    _set(context.variables)
    sys.path[:] = context.path
    with _in_folder(context.folder or "."):
        yield
    if changed := [
        name for name, value in context.variables.items() if os.environ.get(name) != value
    ]:
        raise Unsafe(f"changes {changed[0]}, which the script sets too")
    _set(variables)
    sys.path[:] = path + [each for each in sys.path if each not in context.path + path]


@contextlib.contextmanager
def _in_folder(folder: str) -> Iterator[None]:
    if not os.access(folder, os.X_OK):
        raise Unsafe(f"was made in {folder}, which is gone")
    with contextlib.chdir(folder):
        before = os.getcwd()
        yield
        if os.getcwd() != before:
            raise Unsafe("changes the working directory")


def _set(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextlib.contextmanager
def _reads() -> Iterator[set[str]]:
    kind: Any = type(os.environ)
    original, read = kind.__getitem__, set()

    def note(environment: Any, name: Any) -> Any:
        if not is_reading():
            read.add(os.fsdecode(name))
        return original(environment, name)

    kind.__getitem__ = note
    try:
        yield read
    finally:
        kind.__getitem__ = original


def _handles() -> set[tuple[str, str]]:
    targets = set()
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            targets.add((descriptor, os.readlink(f"/proc/self/fd/{descriptor}")))
    return {each for each in targets if not _SHAREABLE.match(each[1])}


def _is_seeded(python_stream: tuple[Any, ...]) -> bool:
    """A rank's streams are seeded anew as it is forked, which would undo that."""
    # Seeding leaves the stream at the end of its block of 624 words, where a few draws do not.
    seeded = random.getstate() != python_stream and random.getstate()[1][-1] == 624
    if numpy_random := sys.modules.get("numpy.random"):
        seeded |= numpy_random.get_bit_generator().seed_seq is None
    return seeded or any(framework.is_seeded() for framework in frameworks.imported())


def _has_threads() -> bool:
    if threading.active_count() > 1:
        return True
    if _native_threads():
        # A pool that is safe to fork, such as OpenBLAS's, ends its threads before any fork.
        if (child := os.fork()) == 0:
            os._exit(0)
        os.waitpid(child, 0)
    return bool(_native_threads())


def _native_threads() -> list[str]:
    names = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            if int(task.name) != os.getpid():
                names.append((task / "comm").read_text(errors="replace").strip())
    return [name for name in names if name not in _HARMLESS_THREADS]
