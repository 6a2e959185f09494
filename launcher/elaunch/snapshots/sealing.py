"""From the copies of a node's ranks to its image: checksums, the search for NaN, the catalogs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from elaunch.checkpoint import boxes, device_digests, manifest, replicas, saving, writer
from elaunch.checkpoint.errors import NonFinite
from elaunch.checkpoint.finite import find_non_finite
from elaunch.checkpoint.manifest import ArrayInfo, Shard, checksum
from elaunch.checkpoint.saving import RankPart
from elaunch.checkpoint.step_folders import SaveId
from elaunch.snapshots import catalog
from elaunch.snapshots.image import (
    DEVICE_DIGEST,
    Image,
    ImageFile,
    RegionContents,
    ReplicaCheck,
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
    audits: list[ReplicaCheck]
    sampled: bool  # the audits cover only some of the replicas


def seal(regions: Sequence[FilledRegion], each: Callable[..., Iterable[Any]] = map) -> Image:
    """Raises NonFinite or ReplicaMismatch. `each` is a `map`, which may use threads."""
    contents = [_CONTENTS.decode(bytes(region.memory[region.data_size :])) for region in regions]
    first, label = contents[0], contents[0].label
    assert label
    shape = _STRUCTURE.decode(first.shape)
    for rank, other in enumerate(contents, label.rank):
        if other.shape != first.shape:
            replicas.require_same_structure(_STRUCTURE.decode(other.shape), shape, rank)
    author = SaveId(label.origin.generation, label.origin.attempt, label.save)
    stretches: dict[str, ImageFile] = {}

    def parts_of(local_rank: int) -> tuple[RankPart, RankPart]:
        region, mine = regions[local_rank], contents[local_rank]
        common, own = (
            RankPart({}, {}, {}, [], [], {}),
            RankPart(mine.own, mine.private, {}, [], [], {}),
        )
        arrays = shape.arrays | mine.private
        files = [[(name, arrays[name], box) for name, box in file] for file in mine.files]
        starts = file_starts(sum(_size(info, box) for _, info, box in file) for file in files)
        for number, (pieces, start) in enumerate(zip(files, starts, strict=False)):
            is_own = number >= mine.common_files
            # A common file has the same name on every node.
            rank = label.rank + local_rank if is_own else local_rank
            name = saving.file_name(author.prefix, rank, number)
            part = own if is_own else common
            header = _add_file(part, name, pieces, region.memory[start:], bool(label.allowance))
            stretches[name] = ImageFile(
                header, region.offset + start, part.files[name].size, is_own
            )
        return common, own

    common, own = map(list, zip(*each(parts_of, range(len(regions))), strict=True))
    if label.allowance and any(label.allowance.unexpected(part.flaws) for part in (*common, *own)):
        raise NonFinite("it holds values that are not finite")
    audits = [(rank, it) for rank, region in enumerate(regions, label.rank) for it in region.audits]
    parts = [*enumerate(common, label.rank), *enumerate(own, label.rank)]
    # A rank that has on the host what another has on a device has given no digest of it.
    given = {(rank, it[:2]) for rank, it in audits if it[2] == DEVICE_DIGEST}
    wanted = {piece for _, piece in given}
    for rank, part in parts if wanted else ():
        region = regions[rank - label.rank]
        for name, shard in () if region.sampled else part.shards:
            if (name, shard.box) in wanted and (rank, (name, shard.box)) not in given:
                audits.append((rank, _digest(name, shape.arrays[name], shard, region, stretches)))
    # The common pieces are compared between nodes by the image's digest.
    settled = {(name, shard.box) for part in common for name, shard in part.shards}
    audits = [each for each in catalog.compare(audits, parts) if each[1][:2] not in settled]
    tree = catalog.CatalogTree(first.shape, first.extras, label) if label.rank == 0 else None
    of_own = catalog.encode(label.step, label.rank, own, shape.arrays, tree, audits)
    of_common = catalog.encode(label.step, None, common, shape.arrays)
    if label.origin.world_size == len(regions):
        manifest.encode(catalog.assemble([of_own, of_common]))  # what cannot be stored is not good
        return Image(stretches, of_own, of_common)
    alike = ([(part.files, part.shards) for part in common], replicas.canonical_form(shape))
    return Image(stretches, of_own, of_common, checksum(msgspec.msgpack.encode(alike)))


def _digest(
    name: str, info: ArrayInfo, shard: Shard, region: FilledRegion, stretches: dict[str, ImageFile]
) -> ReplicaCheck:
    file = stretches[shard.file]
    data = region.memory[file.offset - region.offset + shard.offset - len(file.header) :]
    digest = device_digests.digest_on_host(data, shard.box, info.item_size)
    return name, shard.box, DEVICE_DIGEST, digest


def _size(info: ArrayInfo, box: boxes.Box) -> int:
    return boxes.volume(box) * info.item_size


def _add_file(
    part: RankPart,
    name: str,
    pieces: list[tuple[str, ArrayInfo, boxes.Box]],
    data: memoryview,
    scan: bool,
) -> bytes:
    """Returns the file's header."""
    header, offset = writer.header_of(pieces), 0
    for array, info, box in pieces:
        item_size, end = info.item_size, offset + _size(info, box)
        stride, sums = manifest.chunk_length(item_size) * item_size, []
        for low in range(offset, end, stride):
            chunk = data[low : min(low + stride, end)]
            sums.append(checksum(chunk))
            if scan and (found := find_non_finite(chunk, info.dtype)):
                part.flaws[array] = part.flaws.get(array, 0) | found
        part.shards.append((array, Shard(box, name, len(header) + offset, sums)))
        offset = end
    part.files[name] = manifest.DataFile(len(header) + offset, len(header), checksum(header))
    return header
