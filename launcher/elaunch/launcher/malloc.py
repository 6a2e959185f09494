"""Finding tcmalloc or jemalloc, to preload it into the ranks."""

import ctypes.util
import os
import subprocess
import sys
from pathlib import Path

from elaunch.protocol.errors import UsageError, did_you_mean

# name: (its libraries, the best first; Debian's package; conda-forge's)
_KNOWN = {
    "tcmalloc": (("tcmalloc_minimal", "tcmalloc"), "libtcmalloc-minimal4", "gperftools"),
    "jemalloc": (("jemalloc",), "libjemalloc2", "jemalloc"),
}


def preload_variables(allocator: str) -> dict[str, str]:
    if allocator == "system":
        return {}
    library = _find(allocator)
    # The loader only warns of a library that it cannot use, and would go on without it.
    trial = subprocess.run(
        [sys.executable, "-I", "-S", "-c", ""],
        env=os.environ | {"LD_PRELOAD": library},
        capture_output=True,
    )
    if trial.returncode or b"cannot be preloaded" in trial.stderr:
        reason = trial.stderr.decode(errors="replace").strip() or "Python does not start with it"
        raise UsageError(f"memory.allocator: {library} cannot be used: {reason}")
    return {"LD_PRELOAD": " ".join(filter(None, [library, os.environ.get("LD_PRELOAD")]))}


def _find(allocator: str) -> str:
    if allocator not in _KNOWN:
        path = os.path.abspath(os.path.expanduser(allocator))
        if not os.path.isfile(path):
            raise UsageError(
                f"memory.allocator={allocator} is not valid: it takes system, tcmalloc, jemalloc "
                f"or a library's path.{did_you_mean(allocator, ['system', *_KNOWN])}"
            )
        return path
    names, debian, conda = _KNOWN[allocator]
    for name in names:
        beside_python = sorted(Path(sys.prefix, "lib").glob(f"lib{name}.so*"))
        if found := (str(beside_python[0]) if beside_python else ctypes.util.find_library(name)):
            return found
    raise UsageError(
        f"memory.allocator={allocator}, but that library is not installed. Install {debian} with "
        f"apt or {conda} from conda-forge, or give the library's path"
    )
