"""`elaunch.save` and `elaunch.load`."""

import contextlib
import os
import secrets
import warnings
from collections.abc import Mapping
from typing import Any

from elaunch.checkpoint import fitting, loading, manifest, saving
from elaunch.checkpoint.errors import CheckpointError, DamagedCheckpoint, NoCheckpoint, StorageError
from elaunch.checkpoint.group import Group, joined_group
from elaunch.checkpoint.manifest import Manifest
from elaunch.checkpoint.outline import outline_of
from elaunch.checkpoint.storage import Folder, open_folder


def save(
    tree: Any,
    url: str | os.PathLike[str],
    *,
    collective: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Store a tree of arrays, plain values and stateful objects in the folder `url`.

    An earlier `save` there is replaced in one atomic step; a job's checkpoint never is.

    If the tree has arrays sharded across processes, or a `PerRank`, every rank must call this.
    Otherwise the caller saves alone, unless `collective=True` asks all ranks to share the work
    and compare their copies. Raises TypeError, with the path, for a leaf that cannot be stored.
    """
    folder, joined = open_folder(url, storage_options), joined_group()
    outline = outline_of(tree, joined.rank)
    if collective is False and outline.needs_all_ranks and joined.size > 1:
        raise ValueError("this tree is spread over the ranks, so it needs collective=True")
    group = joined if collective or outline.needs_all_ranks else Group(joined.rank)
    replaced: list[str] = []

    def begin() -> str:
        replaced.extend(_replaceable_files(folder))
        return f"data-{secrets.token_hex(4)}"

    def commit(stored: Manifest) -> None:
        folder.replace(manifest.NAME, manifest.encode(stored))
        with contextlib.suppress(StorageError):  # the save stands, even if old files linger
            for name in replaced:
                folder.remove(name)

    saving.save_outline(outline, folder, group.lead(begin, str), group, commit)


def load(
    url: str | os.PathLike[str],
    like: Any = None,
    *,
    subtree: str = "",
    collective: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """Load one checkpoint, or the newest good one in a folder of steps.

    With `like`, its tensors and objects are filled in place and JAX arrays take its shardings.
    `subtree` is a path such as "model"; nothing outside it is read.

    If `like` has arrays sharded across processes, or a `PerRank`, every rank must call this, and
    all load the same step. `collective` overrides that.
    """
    folder, joined = open_folder(url, storage_options), joined_group()
    if collective is None:
        collective = joined.size > 1 and fitting.needs_all_ranks(like)
    group = joined if collective else Group(joined.rank, joined.size)
    loaded = loading.load_newest(
        folder,
        group,
        lambda stored, fitter: fitter.fit(loading.subtree(stored.tree, subtree), like),
    )
    for passed_over, reason in loaded.damaged:
        warnings.warn(f"passed over {passed_over}, which is damaged: {reason}", stacklevel=2)
    return loaded.fitted()


def _replaceable_files(folder: Folder) -> list[str]:
    try:
        earlier = manifest.read(folder)
    except NoCheckpoint:
        return []
    except DamagedCheckpoint as error:
        raise CheckpointError(
            f"{folder} holds a damaged or foreign manifest ({error}); move it, or save elsewhere"
        ) from None
    if earlier.origin:
        raise CheckpointError(f"{folder} is a job's checkpoint and is never replaced")
    return list(earlier.files)
