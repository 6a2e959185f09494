"""Noticing that checkpoints which the run has stored are gone, before it resumes without them."""

from elaunch.checkpoint.errors import StorageError
from elaunch.checkpoint.storage import Folder
from elaunch.worker.link import AgentLink, mark_fatal


def check_not_vanished(root: Folder, expected: int, newest: int | None, link: AgentLink) -> None:
    """Compare the newest step that the run has stored, or 0, with the newest one in `root`."""
    if expected and newest is None:
        error = StorageError(
            f"the run stored step {expected} in {root}, but no checkpoint is there now, so it "
            "stops instead of starting over. Put the checkpoints back and run the same command, "
            "or start over with run.resume=never"
        )
        mark_fatal(error)
        raise error
    if newest is not None and newest < expected:
        link.warn_once(
            f"the checkpoint of step {expected} is gone from {root}; the newest one there is of "
            f"step {newest}"
        )
