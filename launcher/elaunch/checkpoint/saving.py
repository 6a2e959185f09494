"""Saving: each rank writes its share, then the leader checks the parts and commits a manifest."""

import contextlib
import time
from collections.abc import Callable, Iterable

import msgspec

from elaunch.checkpoint import (
    device_digests,
    errors,
    manifest,
    pipeline,
    reader,
    replicas,
    step_folders,
    tree_nodes,
    write_plan,
    writer,
)
from elaunch.checkpoint.boxes import Box
from elaunch.checkpoint.errors import CheckpointError, DamagedCheckpoint, ReplicaMismatch
from elaunch.checkpoint.finite import NonFiniteArrays
from elaunch.checkpoint.flatten import FlatTree
from elaunch.checkpoint.group import Group
from elaunch.checkpoint.manifest import ArrayInfo, DataFile, Manifest, Shard, checksum
from elaunch.checkpoint.pruning import Pruner
from elaunch.checkpoint.storage import Folder
from elaunch.checkpoint.tree_nodes import Node
from elaunch.checkpoint.write_plan import Piece


def commit_step(
    root: Folder, pruner: Pruner, author: step_folders.SaveId, stored: Manifest
) -> str | None:
    """Commit and prune. Returns a warning, if there is one."""
    assert stored.step is not None
    folder = root / step_folders.step_name(stored.step)
    committed = step_folders.commit(root, author, stored.step, stored)
    try:
        if committed:
            pruner.prune(author, stored.step, stored)
            return None
        discard_files(folder, stored.files)
        reader.open_checkpoint(folder)  # if it is damaged, a restart sets it aside
        return f"{folder} was there already, and stays"
    except errors.StorageError as error:
        return f"old checkpoint files were not removed: {error}"


class RankPart(msgspec.Struct):
    """What one rank wrote, and the fingerprints of the replicas that it left to others."""

    own: dict[str, Node]
    private: dict[str, ArrayInfo]
    files: dict[str, DataFile]
    shards: list[tuple[str, Shard]]
    replicas: list[tuple[str, Box, str]]
    flaws: NonFiniteArrays
    digests: list[tuple[str, Box, str]] = []  # from devices, of pieces that other ranks hold too


@pipeline.gc_paused()
def save_tree(
    outline: FlatTree,
    folder: Folder,
    prefix: str,
    group: Group,
    commit: Callable[[Manifest], None],
    vet: Callable[[list[NonFiniteArrays]], None] | None = None,
) -> int:
    """Write data files whose names start with `prefix`, and have the leader `commit` them.

    The manifest that `commit` gets has no step or origin yet. Returns the bytes of data stored.
    Before that, `vet` gets the non-finite arrays that each rank holds, and may refuse the save.
    """
    on_devices = group.size > 1 and _compare_structures(outline, group)
    committing = False

    def conclude(parts: list[RankPart]) -> int:
        nonlocal committing
        if vet:
            vet([part.flaws for part in parts])
        merged = merge(replicas.structure_of(outline), outline.extras, parts)
        committing = True
        commit(merged)
        return merged.size

    try:
        return group.collect(
            lambda: _write_part(outline, folder, prefix, group, bool(vet), on_devices),
            RankPart,
            conclude,
            int,
        )
    except Exception:
        # A commit that reported a failure may still have landed, so then its data stays.
        if group.leads and not committing:
            with contextlib.suppress(CheckpointError):
                discard(folder, prefix)
        raise


@pipeline.gc_paused()
def scan_non_finite(outline: FlatTree, group: Group) -> NonFiniteArrays:
    """What a save would find on this rank. Nothing is written."""
    share = write_plan.plan_writes(outline.leaves, group.rank, group.size)
    summarized, others = _split_by_device_support([*share.mine, *share.replicas])
    flaws = device_digests.scan_non_finite(summarized)
    writer.checksums_of(others, flaws)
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


def _compare_structures(outline: FlatTree, group: Group) -> bool:
    """Raises ReplicaMismatch. Returns whether all ranks have the same arrays on devices."""
    mine = replicas.structure_of(outline)
    leaders = group.lead(lambda: mine, replicas.TreeStructure)

    def check() -> str:
        replicas.require_same_structure(mine, leaders, group.rank)
        held = ((name, outline.leaves[name].blocks) for name in sorted(mine.arrays))
        on_host = [name for name, blocks in held if not all(it.summarizes for it in blocks)]
        return checksum(msgspec.msgpack.encode(on_host))

    return group.collect(check, str, lambda by_rank: len(set(by_rank)) == 1, bool)


def _split_by_device_support(pieces: list[Piece]) -> tuple[list[Piece], list[Piece]]:
    """Those that their devices can summarize, and those that must be read."""
    summarized = [piece for piece in pieces if device_digests.can_summarize(piece)]
    return summarized, [piece for piece in pieces if not device_digests.can_summarize(piece)]


def _write_part(
    outline: FlatTree, folder: Folder, prefix: str, group: Group, scan: bool, on_devices: bool
) -> RankPart:
    share = write_plan.plan_writes(outline.leaves, group.rank, group.size)
    summarized, read = (
        _split_by_device_support(share.replicas) if on_devices else ([], share.replicas)
    )
    flaws = device_digests.scan_non_finite(summarized) if scan else None
    part = RankPart(
        outline.own, outline.private_arrays(), {}, [], [], {} if flaws is None else flaws
    )
    if on_devices:
        digests = device_digests.digests_of(
            [*_split_by_device_support(share.shared)[0], *summarized]
        )
        part.digests = [(piece.array, piece.box, digest) for piece, digest in digests.items()]
    for number, pieces in enumerate(write_plan.into_files(share.mine)):
        name = file_name(prefix, group.rank, number)
        part.files[name], written = writer.write_file(folder, name, pieces, flaws)
        part.shards += zip((piece.array for piece in pieces), written, strict=True)
    for piece, sums in writer.checksums_of(read, flaws).items():
        part.replicas.append((piece.array, piece.box, _fingerprint(sums)))
    return part


def merge(shape: replicas.TreeStructure, extras: Node, parts: list[RankPart]) -> Manifest:
    """`shape` and `extras` are the first rank's. Their per-rank nodes are filled in."""
    _require_same_replicas(parts)
    arrays = dict(shape.arrays)
    for part in parts:
        arrays.update(part.private)
    placed: dict[str, list[Shard]] = {name: [] for name in arrays}
    for part in parts:
        for name, shard in part.shards:
            placed[name].append(shard)
    holes = [*tree_nodes.per_rank_nodes(shape.tree), *tree_nodes.per_rank_nodes(extras)]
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


def _require_same_replicas(parts: list[RankPart]) -> None:
    digests: dict[tuple[str, Box], tuple[int, str]] = {}
    for rank, part in enumerate(parts):
        for name, box, digest in part.digests:
            digests.setdefault((name, box), (rank, digest))
    if not (digests or any(part.replicas for part in parts)):
        return
    written = {
        (name, shard.box): (rank, _fingerprint(shard.checksums))
        for rank, part in enumerate(parts)
        for name, shard in part.shards
    }
    for rank, part in enumerate(parts):
        differing = [
            (name, first[0])
            for held, firsts in ((part.replicas, written), (part.digests, digests))
            for name, box, fingerprint in held
            if (first := firsts.get((name, box))) and first[1] != fingerprint
        ]
        if differing:
            raise replicas.mismatch((name for name, _ in differing), rank, differing[0][1])


def _fingerprint(checksums: list[str]) -> str:
    return checksum("".join(checksums).encode())
