"""From the copies of a node's ranks to its image: checksums, the search for NaN, the catalogs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from elaunch.checkpoint import boxes, device_digests, manifest, replicas, saving, writer
from elaunch.checkpoint.errors import NonFinite
from elaunch.checkpoint.manifest import ArrayInfo, Shard, checksum
from elaunch.checkpoint.replicas import DEVICE_DIGEST, ReplicaCheck
from elaunch.checkpoint.saving import RankPart
from elaunch.checkpoint.step_folders import SaveId
from elaunch.snapshots import catalog
from elaunch.snapshots.image import (
    Image,
    ImageFile,
    RegionContents,
    file_starts,
)

_CONTENTS = msgspec.msgpack.Decoder(RegionContents)
_STRUCTURE = msgspec.msgpack.Decoder(replicas.TreeStructure)


@dataclass(frozen=True)
class FilledRegion:
    """What one rank has filled."""

    offset: int  # in the file
    memory: memoryview
    data_size: int  # the contents follow, to the end of `memory`
    checks: list[ReplicaCheck]
    sampled: bool  # the audits cover only some of the replicas


def seal(regions: Sequence[FilledRegion], each: Callable[..., Iterable[Any]] = map) -> Image:
    """Raises NonFinite or ReplicaMismatch. `each` is a `map`, which may use threads."""
    contents = [_CONTENTS.decode(bytes(region.memory[region.data_size :])) for region in regions]
    first, metadata = contents[0], contents[0].metadata
    assert metadata
    structure = _STRUCTURE.decode(first.structure)
    for rank, other in enumerate(contents, metadata.rank):
        if other.structure != first.structure:
            replicas.require_same_structure(_STRUCTURE.decode(other.structure), structure, rank)
    save_id = SaveId(metadata.origin.generation, metadata.origin.attempt, metadata.save)
    image_files: dict[str, ImageFile] = {}

    def parts_of(local_rank: int) -> tuple[RankPart, RankPart]:
        region, mine = regions[local_rank], contents[local_rank]
        common, own = (
            RankPart({}, {}),
            RankPart(mine.per_rank, mine.private),
        )
        arrays = structure.arrays | mine.private
        files = [[(name, arrays[name], box) for name, box in file] for file in mine.files]
        starts = file_starts(sum(_size(info, box) for _, info, box in file) for file in files)
        for number, (pieces, start) in enumerate(zip(files, starts, strict=False)):
            is_own = number >= mine.common_files
            # A common file has the same name on every node.
            rank = metadata.rank + local_rank if is_own else local_rank
            name = saving.file_name(save_id.prefix, rank, number)
            part = own if is_own else common
            non_finite = part.non_finite if metadata.allowed_non_finite else None
            header, entry, shards = writer.checksum_file(
                name, pieces, region.memory[start:], non_finite
            )
            part.files[name] = entry
            part.shards += zip((array for array, _, _ in pieces), shards, strict=True)
            image_files[name] = ImageFile(header, region.offset + start, entry.size, is_own)
        return common, own

    common, own = map(list, zip(*each(parts_of, range(len(regions))), strict=True))
    if metadata.allowed_non_finite and any(
        metadata.allowed_non_finite.unexpected(part.non_finite) for part in (*common, *own)
    ):
        raise NonFinite("it holds values that are not finite")
    checks = [
        (rank, it) for rank, region in enumerate(regions, metadata.rank) for it in region.checks
    ]
    parts = [*enumerate(common, metadata.rank), *enumerate(own, metadata.rank)]
    # A rank that has on the host what another has on a device has given no digest of it.
    given = {(rank, it[:2]) for rank, it in checks if it[2] == DEVICE_DIGEST}
    wanted = {piece for _, piece in given}
    for rank, part in parts if wanted else ():
        region = regions[rank - metadata.rank]
        for name, shard in () if region.sampled else part.shards:
            if (name, shard.box) in wanted and (rank, (name, shard.box)) not in given:
                checks.append(
                    (rank, _digest(name, structure.arrays[name], shard, region, image_files))
                )
    # The common pieces are compared between nodes by the image's digest.
    settled = {(name, shard.box) for part in common for name, shard in part.shards}
    checks = [each for each in catalog.check_replicas(checks, parts) if each[1][:2] not in settled]
    tree = (
        catalog.CatalogTree(first.structure, first.extras, metadata) if metadata.rank == 0 else None
    )
    of_own = catalog.encode(metadata.step, metadata.rank, own, structure.arrays, tree, checks)
    of_common = catalog.encode(metadata.step, None, common, structure.arrays)
    if metadata.origin.world_size == len(regions):
        manifest.encode(catalog.assemble([of_own, of_common]))  # what cannot be stored is not good
        return Image(image_files, of_own, of_common)
    alike = ([(part.files, part.shards) for part in common], replicas.canonical_form(structure))
    return Image(image_files, of_own, of_common, checksum(msgspec.msgpack.encode(alike)))


def _digest(
    name: str,
    info: ArrayInfo,
    shard: Shard,
    region: FilledRegion,
    image_files: dict[str, ImageFile],
) -> ReplicaCheck:
    file = image_files[shard.file]
    data = region.memory[file.offset - region.offset + shard.offset - len(file.header) :]
    digest = device_digests.digest_on_host(data, shard.box, info.item_size)
    return name, shard.box, DEVICE_DIGEST, digest


def _size(info: ArrayInfo, box: boxes.Box) -> int:
    return boxes.volume(box) * info.item_size
