"""Describes a DTensor's sharding as text, so that a restore can build one with no live example."""

import json
import sys
import weakref
from typing import Any

# The meshes of the DTensors that have been in a tree, by the names of their axes.
_meshes: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()


def remember(mesh: Any) -> None:
    _meshes[_name_of(mesh)] = mesh


def describe(tensor: Any) -> str:
    """Each placement is null if replicated, or its tensor axis and, if strided, its factor."""
    placements = [
        None if each.is_replicate() else [each.dim, int(getattr(each, "split_factor", 0))]
        for each in tensor.placements
    ]
    return json.dumps([_name_of(tensor.device_mesh), placements], separators=(",", ":"))


def find(place: str) -> dict[str, Any] | None:
    """Return DTensor's `device_mesh` and `placements`, or None if the mesh is unknown."""
    try:
        name, placements = json.loads(place)
        return {"device_mesh": _meshes[name], "placements": [*map(_placement, placements)]}
    except (ValueError, KeyError, TypeError):
        return None


def _placement(described: list[int] | None) -> Any:
    kinds = sys.modules["torch.distributed.tensor.placement_types"]
    if described is None:
        return kinds.Replicate()
    axis, factor = described
    return kinds._StridedShard(axis, split_factor=factor) if factor else kinds.Shard(axis)


def _name_of(mesh: Any) -> str:
    return ",".join(mesh.mesh_dim_names or ()) or f"{mesh.ndim}d"
