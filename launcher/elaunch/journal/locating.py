"""Finds the checkpoints that a user means by a path."""

from pathlib import Path

from elaunch.journal import jsonl, status
from elaunch.system import run_folder


def checkpoint_url(given: str) -> str:
    """Resolve a run folder to its checkpoints, and a manifest to its folder."""
    given = given.removesuffix("/manifest.json")
    try:
        # A folder of steps may hold a journal too: its mirror, or that of a run in the same folder.
        if not jsonl.segments(Path(given)) or any(Path(given).glob("step-*/manifest.json")):
            return given
    except OSError:  # Whoever reads the checkpoints reports that.
        return given
    if (inside := Path(given) / run_folder.CHECKPOINTS).is_dir():  # the run may have been moved
        return str(inside)
    launch = status.read(Path(given)).launch
    return launch.checkpoint_url if launch else given
