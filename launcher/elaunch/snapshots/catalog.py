"""Catalogs, the parts of a snapshot's manifest. Each is kept with the files that it describes.

One catalog describes the common files, which every node has. Each node also has a catalog of its
own files.
"""

from collections.abc import Iterable, Mapping

import msgspec

from elaunch.checkpoint import replicas, saving, union
from elaunch.checkpoint.boxes import Box
from elaunch.checkpoint.errors import NoCheckpoint
from elaunch.checkpoint.manifest import ArrayInfo, Manifest
from elaunch.checkpoint.replicas import DEVICE_DIGEST, ReplicaCheck
from elaunch.checkpoint.saving import RankPart
from elaunch.checkpoint.tree_nodes import Node
from elaunch.snapshots.image import SnapshotMetadata

# Each encoded `replicas.TreeStructure`, with the ranks that have it.
Structures = list[tuple[list[int], msgspec.Raw]]


class CatalogTree(msgspec.Struct, frozen=True):
    """What only rank 0 records."""

    extras: Node
    metadata: SnapshotMetadata


class Catalog(msgspec.Struct, frozen=True):
    step: int
    first_rank: int | None  # None in the catalog of the common files.
    parts: list[RankPart]  # In order of local rank.
    arrays: dict[str, ArrayInfo]  # The arrays that have shards in these files.
    tree: CatalogTree | None
    structures: Structures  # If all ranks have the same tree, only the first node lists it.
    # Checks of pieces that other nodes may hold, each with its rank.
    checks: list[tuple[int, ReplicaCheck]]

    def as_manifest(self) -> Manifest:
        """Return a partial manifest that is enough to read these files."""
        found = Manifest(
            created=0,
            step=self.step,
            skipped=[],
            origin=None,
            tree=None,
            extras=None,
            files={name: file for part in self.parts for name, file in part.files.items()},
            arrays=self.arrays,
            shards={},
        )
        for part in self.parts:
            for name, shard in part.shards:
                found.shards.setdefault(name, []).append(shard)
        return found


decode = msgspec.msgpack.Decoder(Catalog).decode


def encode(
    step: int,
    first_rank: int | None,
    parts: list[RankPart],
    infos: Mapping[str, ArrayInfo],
    tree: CatalogTree | None = None,
    structures: Structures | None = None,
    checks: Iterable[tuple[int, ReplicaCheck]] = (),
) -> bytes:
    arrays = {name: infos[name] for part in parts for name, _ in part.shards}
    found = Catalog(step, first_rank, parts, arrays, tree, structures or [], list(checks))
    return msgspec.msgpack.encode(found)


def check_replicas(
    checks: list[tuple[int, ReplicaCheck]], parts: Iterable[tuple[int, RankPart]]
) -> list[tuple[int, ReplicaCheck]]:
    """Raise ReplicaMismatch if a check fails. Each check and each part comes with its rank.

    Returns the checks that must still be compared with other nodes: one device digest of each
    piece, and the checksums of the pieces that are not in `parts`.
    """
    digests = [(rank, check) for rank, check in checks if check[2] == DEVICE_DIGEST]
    checksums = [(rank, check) for rank, check in checks if check[2] != DEVICE_DIGEST]
    copied = replicas.written_pieces((rank, part.shards) for rank, part in parts if checksums)
    for rank, other, array in replicas.find_differences([*digests, *checksums], copied):
        raise replicas.mismatch([array], rank, other)
    first_digests: dict[tuple[str, Box], tuple[int, ReplicaCheck]] = {}
    for rank, check in digests:
        first_digests.setdefault(check[:2], (rank, check))
    return [*first_digests.values(), *(each for each in checksums if each[1][:2] not in copied)]


def assemble(encoded: Iterable[bytes]) -> Manifest:
    """Merge the catalogs into a manifest. A catalog may be given twice.

    Raises NoCheckpoint if a catalog is missing, and ReplicaMismatch if replicas differ.
    """
    by_rank = {each.first_rank: each for each in map(decode, encoded)}
    common = by_rank.get(None)
    catalogs = {rank: each for rank, each in by_rank.items() if rank is not None}
    tree = catalogs[0].tree if 0 in catalogs else None
    parts = [part for rank in sorted(catalogs) for part in catalogs[rank].parts]
    if common is None or tree is None or len(parts) != tree.metadata.origin.world_size:
        raise NoCheckpoint("no node holds one of its parts any more")
    check_replicas([check for each in catalogs.values() for check in each.checks], enumerate(parts))
    for own, alike in zip(parts, common.parts, strict=False):
        own.files.update(alike.files)
        own.shards.extend(alike.shards)
    same: dict[bytes, list[int]] = {}
    for rank in sorted(catalogs):
        for ranks, each in catalogs[rank].structures:
            same.setdefault(bytes(each), []).extend(ranks)
    structure = union.union_of(union.decoded((ranks, each) for each, ranks in same.items()))
    return tree.metadata.apply_to(saving.merge(structure, tree.extras, parts))
