"""From the ranks' copies to a checkpoint: checksums, the search for NaN, and the manifest."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from elaunch.checkpoint import boxes, dtypes, manifest, replicas, saving, writer
from elaunch.checkpoint.errors import NonFinite
from elaunch.checkpoint.finite import flaws_in
from elaunch.checkpoint.manifest import ArrayInfo, Shard, checksum
from elaunch.checkpoint.saving import Part
from elaunch.checkpoint.series import Author
from elaunch.checkpoint.snapshot.contents import Audit, Contents, file_starts
from elaunch.checkpoint.snapshot.image import Image, Stretch

_CONTENTS = msgspec.msgpack.Decoder(Contents)
_SHAPE = msgspec.msgpack.Decoder(replicas.Shape)


@dataclass(frozen=True)
class Region:
    """What one rank has filled."""

    offset: int  # in the file
    memory: memoryview
    data_size: int  # the contents follow, to the end of `memory`
    audits: list[Audit]


def seal(regions: Sequence[Region], each: Callable[..., Iterable[Any]] = map) -> Image:
    """Raises NonFinite or ReplicaMismatch. `each` is a `map`, which may use threads."""
    contents = [_CONTENTS.decode(bytes(region.memory[region.data_size :])) for region in regions]
    first, label = contents[0], contents[0].label
    assert label
    shape = _SHAPE.decode(first.shape)
    for rank, other in enumerate(contents):
        if other.shape != first.shape:
            replicas.require_same_shape(_SHAPE.decode(other.shape), shape, rank)
    author = Author(label.origin.generation, label.origin.attempt, label.save)
    stretches: dict[str, Stretch] = {}

    def part_of(rank: int) -> Part:
        region, mine = regions[rank], contents[rank]
        part, arrays = Part(mine.own, mine.private, {}, [], [], {}), shape.arrays | mine.private
        files = [[(name, arrays[name], box) for name, box in file] for file in mine.files]
        starts = file_starts(sum(_size(info, box) for _, info, box in file) for file in files)
        for number, (pieces, start) in enumerate(zip(files, starts, strict=False)):
            name = saving.file_name(author.prefix, rank, number)
            header = _add_file(part, name, pieces, region.memory[start:], bool(label.allowance))
            stretches[name] = Stretch(header, region.offset + start)
        return part

    parts: list[Part] = list(each(part_of, range(len(regions))))
    if label.allowance and any(label.allowance.beyond(part.flaws) for part in parts):
        raise NonFinite("it holds values that are not finite")
    _compare_audits(regions, parts)
    merged = saving.merge(shape, first.extras, parts)
    return Image(manifest.encode(label.put_on(merged)), stretches, label.save)


def _size(info: ArrayInfo, box: boxes.Box) -> int:
    return boxes.volume(box) * dtypes.item_size(info.dtype)


def _add_file(
    part: Part,
    name: str,
    pieces: list[tuple[str, ArrayInfo, boxes.Box]],
    data: memoryview,
    scan: bool,
) -> bytes:
    """Returns the file's header."""
    header, offset = writer.header_of(pieces), 0
    for array, info, box in pieces:
        item_size, end = dtypes.item_size(info.dtype), offset + _size(info, box)
        stride, sums = manifest.chunk_length(item_size) * item_size, []
        for low in range(offset, end, stride):
            chunk = data[low : min(low + stride, end)]
            sums.append(checksum(chunk))
            if scan and (found := flaws_in(chunk, info.dtype)):
                part.flaws[array] = part.flaws.get(array, 0) | found
        part.shards.append((array, Shard(box, name, len(header) + offset, sums)))
        offset = end
    part.files[name] = manifest.DataFile(len(header) + offset, len(header), checksum(header))
    return header


def _compare_audits(regions: Sequence[Region], parts: list[Part]) -> None:
    copied = {
        (name, shard.box): (rank, shard.checksums)
        for rank, part in enumerate(parts)
        for name, shard in part.shards
    }
    for rank, region in enumerate(regions):
        for name, box, number, digest in region.audits:
            if (theirs := copied.get((name, box))) and theirs[1][number] != digest:
                raise replicas.mismatch([name], rank, theirs[0])
