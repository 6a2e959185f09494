"""Saving: each rank writes its share, then the leader checks the parts and commits a manifest."""

import contextlib
import time
from collections.abc import Callable, Iterable

import msgspec

from elaunch.checkpoint import manifest, nodes, pipeline, replicas, shares, writer
from elaunch.checkpoint.boxes import Box
from elaunch.checkpoint.errors import CheckpointError, DamagedCheckpoint, ReplicaMismatch
from elaunch.checkpoint.finite import Flaws
from elaunch.checkpoint.group import Group
from elaunch.checkpoint.manifest import ArrayInfo, DataFile, Manifest, Shard, checksum
from elaunch.checkpoint.nodes import Node
from elaunch.checkpoint.outline import Outline
from elaunch.checkpoint.storage import Folder


class Part(msgspec.Struct):
    """What one rank wrote, and the fingerprints of the replicas that it left to others."""

    own: dict[str, Node]
    private: dict[str, ArrayInfo]
    files: dict[str, DataFile]
    shards: list[tuple[str, Shard]]
    replicas: list[tuple[str, Box, str]]
    flaws: Flaws


@pipeline.collector_paused()
def save_outline(
    outline: Outline,
    folder: Folder,
    prefix: str,
    group: Group,
    commit: Callable[[Manifest], None],
    vet: Callable[[list[Flaws]], None] | None = None,
) -> int:
    """Write data files whose names start with `prefix`, and have the leader `commit` them.

    The manifest that `commit` gets has no step or origin yet. Returns the bytes of data stored.
    Before that, `vet` gets the non-finite arrays that each rank holds, and may refuse the save.
    """
    if group.size > 1:
        mine = replicas.shape_of(outline)
        leaders = group.lead(lambda: mine, replicas.Shape)
        group.together(lambda: replicas.require_same_shape(mine, leaders, group.rank))
    committing = False

    def conclude(parts: list[Part]) -> int:
        nonlocal committing
        if vet:
            vet([part.flaws for part in parts])
        merged = merge(replicas.shape_of(outline), outline.extras, parts)
        committing = True
        commit(merged)
        return merged.size

    try:
        return group.collect(
            lambda: _write_part(outline, folder, prefix, group, bool(vet)), Part, conclude, int
        )
    except Exception:
        # A commit that reported a failure may still have landed, so then its data stays.
        if group.leads and not committing:
            with contextlib.suppress(CheckpointError):
                discard(folder, prefix)
        raise


@pipeline.collector_paused()
def flaws_of(outline: Outline, group: Group) -> Flaws:
    """What a save would find on this rank. Nothing is written."""
    share = shares.share_of(outline.leaves, group.rank, group.size)
    flaws: Flaws = {}
    writer.checksums_of([*share.mine, *share.replicas], flaws)
    return flaws


def file_name(prefix: str, rank: int, number: int) -> str:
    return f"{prefix}-r{rank}-{number}.safetensors"


def discard(folder: Folder, prefix: str) -> None:
    """Remove the data files of a save that will never be committed."""
    discard_files(folder, [name for name in folder.entries() if name.startswith(f"{prefix}-")])


def discard_files(folder: Folder, names: Iterable[str]) -> None:
    for name in names:
        folder.remove(name)
    folder.remove_if_empty()


def _write_part(outline: Outline, folder: Folder, prefix: str, group: Group, scan: bool) -> Part:
    part = Part(outline.own, outline.private_arrays(), {}, [], [], {})
    flaws = part.flaws if scan else None
    share = shares.share_of(outline.leaves, group.rank, group.size)
    for number, pieces in enumerate(shares.into_files(share.mine)):
        name = file_name(prefix, group.rank, number)
        part.files[name], written = writer.write_file(folder, name, pieces, flaws)
        part.shards += zip((piece.array for piece in pieces), written, strict=True)
    for piece, sums in writer.checksums_of(share.replicas, flaws).items():
        part.replicas.append((piece.array, piece.box, _fingerprint(sums)))
    return part


def merge(shape: replicas.Shape, extras: Node, parts: list[Part]) -> Manifest:
    """`shape` and `extras` are the first rank's. Their per-rank nodes are filled in."""
    _require_same_replicas(parts)
    arrays = dict(shape.arrays)
    for part in parts:
        arrays.update(part.private)
    placed: dict[str, list[Shard]] = {name: [] for name in arrays}
    for part in parts:
        for name, shard in part.shards:
            placed[name].append(shard)
    holes = [*nodes.per_rank_nodes(shape.tree), *nodes.per_rank_nodes(extras)]
    for name, hole in zip(parts[0].own, holes, strict=True):
        hole.ranks[:] = [part.own[name] for part in parts]
    merged = Manifest(
        created=time.time(),
        step=None,
        skipped=[],
        origin=None,
        tree=shape.tree,
        extras=extras,
        files={name: file for part in parts for name, file in part.files.items()},
        arrays=arrays,
        shards=placed,
    )
    try:
        manifest.validate(merged)
    except DamagedCheckpoint as error:
        raise ReplicaMismatch(
            f"the ranks' parts do not add up to the state ({error}); every rank must save the "
            "same tree with the same shardings"
        ) from None
    return merged


def _require_same_replicas(parts: list[Part]) -> None:
    if not any(part.replicas for part in parts):
        return
    written = {
        (name, shard.box): (rank, _fingerprint(shard.checksums))
        for rank, part in enumerate(parts)
        for name, shard in part.shards
    }
    for rank, part in enumerate(parts):
        differing = [
            (name, first[0])
            for name, box, fingerprint in part.replicas
            if (first := written.get((name, box))) and first[1] != fingerprint
        ]
        if differing:
            raise replicas.mismatch((name for name, _ in differing), rank, differing[0][1])


def _fingerprint(checksums: list[str]) -> str:
    return checksum("".join(checksums).encode())
