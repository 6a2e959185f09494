"""Finds the foreign checkpoint at a path, and reads it as a tree with its format's library."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from elaunch.checkpoint import foreign, loading
from elaunch.checkpoint.foreign import ForeignCheckpoint, ForeignFormat
from elaunch.checkpoint.storage import Folder, is_local, open_folder
from elaunch.convert import libraries
from elaunch.protocol.errors import UsageError

_SHARD = re.compile(r".*-\d+-of-\d+\.\w+")


class _ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]


def locate(source: str) -> ForeignCheckpoint:
    if not is_local(source):
        raise UsageError(f"import reads a local file or folder; download {source} first")
    location = open_folder(source)
    if not Path(location.path).exists():
        raise UsageError(foreign.why_no_data(location) or f"{source} does not exist")
    found = foreign.find(location)
    if not found:
        raise UsageError(_why_unrecognized(location))
    names = [each.location.name for each in found]
    if found[0].location != location and all(map(_SHARD.fullmatch, names)):
        raise UsageError(f"{source} holds shards such as {names[0]}, but not their index.json")
    if len(found) > 1:
        raise UsageError(f"{source} holds several checkpoints; name one of {', '.join(names[:8])}")
    return found[0]


def _why_unrecognized(location: Folder) -> str:
    if loading.candidates(location):
        return f"{location} is already an elaunch checkpoint"
    entries = location.entries()
    if any(name.endswith(".distcp") for name in entries):
        return (
            f"{location} has DCP's data files but no .metadata; "
            "the save did not finish, or a copy left out that hidden file"
        )
    folders = sorted(name for name, size in entries.items() if size is None)[-50:]
    if inner := [name for name in folders if foreign.find(location / name)]:
        return f"{location} holds checkpoints in subfolders; name one of {', '.join(inner[-8:])}"
    return foreign.why_no_data(location) or (
        f"{location} is not in a format that import reads: safetensors, a sharded Hugging Face "
        "model, torch.save, torch's distributed checkpoints or Orbax"
    )


def read(source: ForeignCheckpoint, trust: bool, notify: Callable[[str], None]) -> Any:
    """Return the tree. Where the format allows it, no array has been read yet."""
    path, purpose = Path(source.location.path), f"reading {source.format.value}"
    if source.format in (ForeignFormat.TORCH, ForeignFormat.DCP):
        libraries.require("torch", purpose)
        notify(
            "unpickling without restrictions, which can run any code in the source"
            if trust
            else "unpickling only tensors and plain values, because torch's formats are pickles"
        )
    with libraries.reading(source.location):
        match source.format:
            case ForeignFormat.SAFETENSORS:
                libraries.require("safetensors", purpose)
                from elaunch.convert import safetensors_files

                return safetensors_files.read(path)
            case ForeignFormat.TORCH:
                from elaunch.convert import torch_files

                return torch_files.read(path, trust)
            case ForeignFormat.DCP:
                from elaunch.convert import dcp_folders

                return dcp_folders.read(path, trust)
            case ForeignFormat.ORBAX:
                libraries.require("orbax", purpose)
                from elaunch.convert import orbax_folders

                return orbax_folders.read(path, notify)
            case ForeignFormat.INDEX:
                return _read_shards(path, trust, notify)
            case ForeignFormat.LFS_POINTER:
                raise UsageError(
                    f"{source.location} is a Git LFS pointer, not the data; run `git lfs pull`"
                )


def _read_shards(index: Path, trust: bool, notify: Callable[[str], None]) -> dict[str, Any]:
    files = msgspec.json.decode(index.read_bytes(), type=_ShardIndex).weight_map
    names = sorted(set(files.values()))
    if outside := [name for name in names if Path(name).is_absolute() or ".." in Path(name).parts]:
        raise UsageError(f"{index} names {outside[0]}, which is outside its folder")
    if missing := [name for name in names if not (index.parent / name).is_file()]:
        if problem := foreign.why_no_data(open_folder(index.parent / missing[0])):
            raise UsageError(problem)
        raise UsageError(
            f"{index.parent} lacks {len(missing)} of the {len(names)} shards that its index "
            f"names, such as {missing[0]}; download the rest"
        )
    shards = {}
    for name in names:
        shard = locate(str(index.parent / name))
        if shard.format is ForeignFormat.INDEX:
            raise UsageError(f"{index} names another index, {name}, as a shard")
        shards[name] = read(shard, trust, notify)
    for key, name in files.items():
        if not isinstance(shards[name], Mapping) or key not in shards[name]:
            raise UsageError(
                f"{name} lacks {key}, which {index} places there; "
                "the files may be from different revisions"
            )
    return {key: shards[name][key] for key, name in files.items()}
