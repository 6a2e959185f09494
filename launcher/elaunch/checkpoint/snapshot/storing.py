"""Writing a sealed snapshot to a job's folder of checkpoints."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace

from elaunch.checkpoint import manifest, reader, saving, series
from elaunch.checkpoint.committing import commit_step
from elaunch.checkpoint.errors import CheckpointError, Superseded
from elaunch.checkpoint.pruning import Keep, Pruner
from elaunch.checkpoint.snapshot import image
from elaunch.checkpoint.storage import Folder, open_folder


class Storer:
    def __init__(self, url: str, keep: Keep, attempt: Callable[[], int]) -> None:
        """`attempt` tells the run's current one, in whose name a step is committed."""
        self._root, self._attempt = open_folder(url), attempt
        self._pruner = Pruner(self._root, keep)

    def store(self, descriptor: int, index_size: int) -> tuple[int, str | None]:
        """Returns the size, and perhaps a warning. Every byte is checked on its way."""
        found = image.read_index(descriptor, index_size)
        source, stored = image.folder_of(descriptor, found), manifest.decode(found.manifest)
        assert stored.origin
        assert stored.step is not None
        author = series.Author(stored.origin.generation, stored.origin.attempt, found.save)
        folder = self._root / series.step_name(stored.step)
        committing = False
        try:
            if _holds(folder, stored):
                # An earlier write did commit, although it could not tell. Its files must stay.
                return reader.open_checkpoint(folder).size, None
            for name in stored.files:
                folder.write(name, functools.partial(reader.stream_file, source, stored, name))
            committing = True
            return stored.size, self._commit(author, stored)
        except CheckpointError as error:
            # A commit that reported a failure may still have landed, so then its data stays.
            with contextlib.suppress(CheckpointError):
                if (isinstance(error, Superseded) or not committing) and not _holds(folder, stored):
                    saving.discard(folder, author.prefix)
            raise

    def _commit(self, author: series.Author, stored: manifest.Manifest) -> str | None:
        attempt = self._attempt()
        while True:
            try:
                as_now = replace(author, attempt=attempt)
                return commit_step(self._root, self._pruner, as_now, author.prefix, stored)
            except Superseded:
                attempt, before = self._attempt(), attempt
                if attempt == before:
                    raise


def _holds(folder: Folder, stored: manifest.Manifest) -> bool:
    """Whether the folder's checkpoint is made of these very files."""
    committed = folder.size(manifest.NAME) is not None
    return committed and not stored.files.keys().isdisjoint(manifest.read(folder).files)
