"""The end of a job's save, whichever process wrote the files."""

from elaunch.checkpoint import errors, reader, saving, series
from elaunch.checkpoint.manifest import Manifest
from elaunch.checkpoint.pruning import Pruner
from elaunch.checkpoint.storage import Folder


def commit_step(
    root: Folder, pruner: Pruner, author: series.Author, stored: Manifest
) -> str | None:
    """Commit and prune. Returns a warning, if there is one."""
    assert stored.step is not None
    folder = root / series.step_name(stored.step)
    committed = series.commit(root, author, stored.step, stored)
    try:
        if committed:
            pruner.prune(author, stored.step, stored)
            return None
        saving.discard_files(folder, stored.files)
        reader.open_checkpoint(folder)  # if it is damaged, a restart sets it aside
        return f"{folder} was there already, and stays"
    except errors.StorageError as error:
        return f"old checkpoint files were not removed: {error}"
