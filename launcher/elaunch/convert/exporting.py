"""Exports a subtree of a checkpoint as a DCP or Orbax folder, which appears atomically."""

import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from elaunch.checkpoint import loading, reader
from elaunch.checkpoint.errors import CheckpointError, StateMismatch, StorageError
from elaunch.checkpoint.export import Exported
from elaunch.checkpoint.group import Group
from elaunch.checkpoint.manifest import Manifest
from elaunch.checkpoint.storage import Folder
from elaunch.convert import libraries, trees
from elaunch.convert.stored_arrays import StoredArray, plain_tree
from elaunch.protocol.errors import UsageError

FolderFormat = Literal["dcp", "orbax"]

# `--force` deletes a folder only if everything in it has one of these names.
_OWN_FILES = {
    "dcp": re.compile(r"\.metadata|.*\.distcp"),
    "orbax": re.compile(
        r"_METADATA|_CHECKPOINT_METADATA|_sharding|_strings\.json|commit_success\.txt"
        r"|manifest\.ocdbt|ocdbt\.process_\d+|d|array_metadatas"
    ),
}


def export_folder(
    folder: Folder, path: str, output: Path, kind: FolderFormat, force: bool
) -> loading.Loaded[Exported]:
    output = output.resolve()

    def attempt(candidate: Folder) -> tuple[Manifest, Exported]:
        stored = reader.open_checkpoint(candidate)
        tree = plain_tree(candidate, stored, loading.subtree(stored.tree, path))
        # Both libraries need a dict at the top.
        top = trees.children(tree)
        tree = {path or "value": tree} if top is None else {str(k): it for k, it in top.items()}
        arrays = [key for key, leaf in trees.leaves(tree) if isinstance(leaf, StoredArray)]
        if not arrays:
            raise StateMismatch(f"{path or 'the tree'} holds no arrays")
        with tempfile.TemporaryDirectory(".draft", f".{output.name}.", output.parent) as scratch:
            draft = Path(scratch, "new")
            left_out = write(tree, draft)
            size = sum(file.stat().st_size for file in draft.rglob("*") if file.is_file())
            _publish(draft, output)
        return stored, Exported(len(set(arrays) - set(left_out)), size, left_out)

    try:
        _require_free(output, kind, force)
        write = _writer(kind)
        output.parent.mkdir(parents=True, exist_ok=True)
        return loading.first_good(folder, Group(), attempt)
    except (CheckpointError, UsageError):
        raise
    except Exception as error:  # The libraries' errors have no other common base.
        raise StorageError(f"cannot write {output}: {libraries.summary(error)}") from None


def _writer(kind: FolderFormat) -> Callable[[dict[str, Any], Path], list[str]]:
    if kind == "dcp":
        libraries.require("torch", "--format dcp")
        from elaunch.convert import dcp_folders

        return dcp_folders.write
    libraries.require("orbax", "--format orbax")
    from elaunch.convert import orbax_folders

    return orbax_folders.write


def _require_free(output: Path, kind: FolderFormat, force: bool) -> None:
    if not output.exists():
        return
    if not output.is_dir():
        raise UsageError(f"{output} is a file, and --format {kind} writes a folder")
    names = sorted(entry.name for entry in output.iterdir())
    if others := [name for name in names if not _OWN_FILES[kind].fullmatch(name)]:
        raise UsageError(f"{output} holds other files, such as {others[0]}; choose a new folder")
    if names and not force:
        raise UsageError(f"{output} exists; choose another name, or replace it with --force")


def _publish(draft: Path, output: Path) -> None:
    if not output.exists():
        draft.rename(output)
        return
    earlier = output.rename(draft.with_name("earlier"))
    try:
        draft.rename(output)
    except BaseException:
        earlier.rename(output)
        raise
