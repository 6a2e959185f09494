"""Stores a foreign checkpoint as an elaunch checkpoint."""

import functools
from collections.abc import Callable
from typing import Any

from elaunch.checkpoint import api, flatten, foreign, manifest, step_folders
from elaunch.checkpoint.foreign import ForeignCheckpoint, ForeignFormat
from elaunch.checkpoint.storage import Folder, open_folder
from elaunch.convert import keys, sources, trees
from elaunch.convert.keys import KeyEdits
from elaunch.protocol.errors import UsageError


def import_checkpoint(
    source: ForeignCheckpoint,
    url: str,
    edits: KeyEdits,
    notify: Callable[[str], None],
    *,
    trust: bool,
    force: bool,
) -> None:
    _require_free(open_folder(url), force)
    notify = functools.cache(notify)  # Each shard of a model would repeat the same notice.
    try:
        tree = keys.select(sources.read(source, trust, notify), edits.select)
        if not edits.keep_names:
            tree = _with_live_names(tree, source.format, notify)
        tree = keys.apply(tree, edits)
        if not flatten.holds_state(tree):
            raise UsageError(f"there are no arrays to import from {source.location}")
        api.save(tree, url)
    except TypeError as error:
        raise UsageError(f"{error}. Or leave it out with --drop or --select") from None
    except RecursionError:
        raise UsageError(f"{source.location} is nested too deeply, or contains itself") from None


def _with_live_names(tree: Any, source: ForeignFormat, notify: Callable[[str], None]) -> Any:
    if source is ForeignFormat.ORBAX:
        return keys.with_integer_keys(tree)
    if source is ForeignFormat.DCP:
        tree = keys.with_positional_optimizers(tree)
    unwrapped = keys.without_wrappers(tree)
    for (old, _), (new, _) in zip(trees.leaves(tree), trees.leaves(unwrapped), strict=True):
        if old != new:
            notify(f"removed the prefixes of DDP and torch.compile: {old} is now {new}")
            break
    return unwrapped


def _require_free(folder: Folder, force: bool) -> None:
    if step_folders.is_job_folder(folder):
        raise UsageError(f"{folder} holds a job's checkpoints; import into a new folder")
    if folder.size(manifest.NAME) is not None:
        if not force:
            raise UsageError(
                f"{folder} holds a checkpoint; choose another folder, or replace it with --force"
            )
    elif foreign.is_file(folder):
        raise UsageError(f"{folder} is a file; import into a new folder")
    elif found := foreign.find(folder):
        raise UsageError(f"{folder} holds {found[0].format.value}; import into a new folder")
