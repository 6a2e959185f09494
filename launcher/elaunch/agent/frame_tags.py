"""Tags the stack frames that are elaunch's own, before the policy reads them.

A rank may run a copy of elaunch at another path, so frames are matched by module name.
"""

import functools
from collections.abc import Sequence
from pathlib import Path

import elaunch
from elaunch.protocol.diagnostics import Frame, FrameTag

# These are names because the agent must not import torch or JAX. A test checks that each exists.
PROBE_THREAD = "elaunch.worker.probe"
SCRIPT_STARTERS = ("elaunch.worker.boot", "elaunch.forkserver.template")
TAGS = {
    "elaunch.frameworks.torch.kv_store": FrameTag.KV_STORE,
    "elaunch.frameworks.jax.kv_store": FrameTag.KV_STORE,
    "elaunch.frameworks.torch.transfers": FrameTag.TORCH_SENSOR,
}


def tagged(frames: Sequence[Frame]) -> tuple[Frame, ...]:
    """Tag one thread's frames, and drop those that start the script or run the probe's thread."""
    if frames and _module_of(frames[-1].file) == PROBE_THREAD:
        return ()
    kept = []
    for frame in frames:
        module = _module_of(frame.file)
        if frame.file != "<frozen runpy>" and module not in SCRIPT_STARTERS:
            tag = TAGS.get(module, FrameTag.ELAUNCH) if module else FrameTag.NONE
            kept.append(Frame(frame.function, frame.file, frame.line, tag))
    return tuple(kept)


def _module_of(file: str) -> str | None:
    _, found, within = file.rpartition("/elaunch/")
    return _modules_by_file().get(within) if found else None


@functools.cache
def _modules_by_file() -> dict[str, str]:
    """Recipes are left out: their code is the training script."""
    package = Path(elaunch.__file__).parent
    files = (file.relative_to(package) for file in package.rglob("*.py"))
    return {
        str(file): ".".join(["elaunch", *file.with_suffix("").parts])
        for file in files
        if file.parts[0] != "recipes"
    }
