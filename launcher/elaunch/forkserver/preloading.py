"""Imports a module in the template, and checks that the process is still safe to fork."""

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
from elaunch.forkserver import reseeding
from elaunch.forkserver.import_recorder import ImportContext
from elaunch.system.user_code import is_user_code

_PER_RANK = re.compile(
    r"((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|JAX_COORDINATOR_ADDRESS"
    r"|TORCHELASTIC_\w+|ROLE_NAME"
)
# Reads from C cannot be recorded, so this lists the variables that libraries read in C as they
# load. NCCL and the flight recorder read theirs later, when a process group is made.
_READ_NATIVELY = re.compile(
    r"(G?OMP|KMP|MKL|OPENBLAS|NUMEXPR|ATEN|(PY)?TORCH|TF|GLOG)_(?!HOME|NCCL_|FR_)"
)
_SHAREABLE = re.compile(r"/dev/(u?random|null)|/proc/")
_HARMLESS_THREADS = ("jemalloc_bg_thd",)


class UnsafeImport(Exception):
    """The import has made this process unsafe to fork. The message says what the import did."""


class PartialImport(Exception):
    """The import failed and left submodules behind. It may still succeed in a rank."""


def preload(name: str, context: ImportContext) -> None:
    """Import the module in the context that the script had, or raise if that was unsafe.

    The import's own changes to the environment are kept, and the script's are undone.
    """
    if native := sorted(filter(_READ_NATIVELY.match, context.unknown)):
        raise UnsafeImport(f"may read {native[0]}, which the script computes")
    if context.folder is None:
        raise UnsafeImport("may depend on the working directory, which the script computes")
    known, open_files, python_rng = set(sys.modules), _open_files(), random.getstate()
    failing = contextlib.suppress(Exception, SystemExit)
    try:
        with (
            _in_context(context),
            reseeding.track_unseeded(),
            _recording_reads() as read,
            failing,
        ):
            importlib.import_module(name)
    except reseeding.UnseededRngUse:
        raise UnsafeImport("draws from an unseeded generator") from None
    if name not in sys.modules and any(each.startswith(f"{name}.") for each in sys.modules):
        raise PartialImport
    if asked := sorted({*filter(_PER_RANK.fullmatch, read), *read & context.unknown}):
        raise UnsafeImport(f"reads {asked[0]}, which may differ between ranks or attempts")
    if _is_seeded(python_rng):
        raise UnsafeImport("seeds a global random stream")
    for new in sys.modules.keys() - known:
        file = getattr(sys.modules[new], "__dict__", {}).get("__file__")
        if (
            isinstance(file, str)
            and os.path.isabs(file)
            and is_user_code(file)
            and os.path.exists(file)
        ):
            raise UnsafeImport(f"imports {file}, which is not an installed module")
    if opened := _open_files() - open_files:
        raise UnsafeImport(f"opens {min(opened)[1]} and keeps it open")
    for framework in frameworks.imported():
        if hazard := framework.fork_hazard():
            raise UnsafeImport(hazard)
    if _has_threads():
        raise UnsafeImport("starts a thread")


@contextlib.contextmanager
def _in_context(context: ImportContext) -> Iterator[None]:
    variables = {name: os.environ.get(name) for name in context.variables}
    path = list(sys.path)
    _set_variables(context.variables)
    sys.path[:] = context.path
    with _in_folder(context.folder or "."):
        yield
    if changed := [
        name for name, value in context.variables.items() if os.environ.get(name) != value
    ]:
        raise UnsafeImport(f"changes {changed[0]}, which the script sets too")
    _set_variables(variables)
    sys.path[:] = path + [each for each in sys.path if each not in context.path + path]


@contextlib.contextmanager
def _in_folder(folder: str) -> Iterator[None]:
    if not os.access(folder, os.X_OK):
        raise UnsafeImport(f"was imported in {folder}, which no longer exists")
    with contextlib.chdir(folder):
        before = os.getcwd()
        yield
        if os.getcwd() != before:
            raise UnsafeImport("changes the working directory")


def _set_variables(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextlib.contextmanager
def _recording_reads() -> Iterator[set[str]]:
    kind: Any = type(os.environ)
    original, read = kind.__getitem__, set()

    def note(environment: Any, name: Any) -> Any:
        if not _is_caching_rank():
            read.add(os.fsdecode(name))
        return original(environment, name)

    kind.__getitem__ = note
    try:
        yield read
    finally:
        kind.__getitem__ = original


def _open_files() -> set[tuple[str, str]]:
    targets = set()
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            targets.add((descriptor, os.readlink(f"/proc/self/fd/{descriptor}")))
    return {each for each in targets if not _SHAREABLE.match(each[1])}


def _is_seeded(python_rng: tuple[Any, ...]) -> bool:
    """Whether the import seeded a global RNG. Reseeding each forked rank would undo that."""
    # Seeding leaves the RNG at the end of its block of 624 words, and a few draws do not.
    seeded = random.getstate() != python_rng and random.getstate()[1][-1] == 624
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


def _lightning_rank(module: Any) -> int:
    return int(module._get_rank() or 0)


def _torchmetrics_rank(module: Any) -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


# These modules read the rank at import and cache it in `rank_zero_only.rank`. They are safe to
# preload, because each forked rank refreshes that value.
_RANK_CACHING_MODULES: dict[str, Callable[[Any], int]] = {
    "lightning.fabric.utilities.rank_zero": _lightning_rank,
    "lightning_fabric.utilities.rank_zero": _lightning_rank,
    "torchmetrics.utilities.prints": _torchmetrics_rank,
}


def _is_caching_rank() -> bool:
    """Whether one of those modules is the caller of the `os.environ` lookup in progress."""
    frame: Any = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in (
        "os",
        "collections.abc",
        "_collections_abc",
    ):
        frame = frame.f_back
    names = frame.f_globals
    known = names.get("__name__") in _RANK_CACHING_MODULES and hasattr(
        names.get("rank_zero_only"), "__dict__"
    )
    return known and frame.f_code.co_name in ("_get_rank", "<module>")


def refresh_cached_ranks() -> None:
    for name, rank_of in _RANK_CACHING_MODULES.items():
        module: Any = sys.modules.get(name)
        if hasattr(getattr(module, "rank_zero_only", None), "rank"):
            module.rank_zero_only.rank = rank_of(module)
