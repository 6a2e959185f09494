"""Streaming pieces into safetensors files, a chunk at a time."""

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from elaunch.checkpoint import boxes, manifest, pipeline
from elaunch.checkpoint.arrays import as_raw
from elaunch.checkpoint.boxes import Box
from elaunch.checkpoint.finite import NonFiniteArrays, find_non_finite
from elaunch.checkpoint.manifest import MAX_HEADER_BYTES, ArrayInfo, DataFile, Shard, checksum
from elaunch.checkpoint.storage import Folder
from elaunch.checkpoint.write_plan import Piece

_ALIGNMENT = 64


def encode_header(
    tensors: Iterable[tuple[str, str, tuple[int, ...], int]], metadata: dict[str, str]
) -> bytes:
    """The header for tensors, as (name, dtype, shape, bytes), that follow it in this order."""
    entries: dict[str, object] = {"__metadata__": metadata}
    offset = 0
    for name, dtype, shape, size in tensors:
        while name in entries:
            name += "~"
        declared, extent = manifest.as_safetensors(dtype, shape)
        entries[name] = {
            "dtype": declared,
            "shape": extent,
            "data_offsets": [offset, offset + size],
        }
        offset += size
    text = msgspec.json.encode(entries)
    text += b" " * (-(len(text) + 8) % _ALIGNMENT)
    if len(text) > MAX_HEADER_BYTES:
        raise TypeError(f"{len(entries) - 1} arrays are too many for one file; stack some of them")
    return len(text).to_bytes(8, "little") + text


_THREADS = 2  # they copy and hash, while the caller's thread writes

Checksums = dict[Piece, list[str]]


class WriteChunk(NamedTuple):
    piece: Piece
    low: int
    high: int

    def size(self) -> int:
        return (self.high - self.low) * self.piece.item_size

    def number(self) -> int:
        return self.low // manifest.chunk_length(self.piece.item_size)


def write_file(
    folder: Folder, name: str, pieces: list[Piece], flaws: NonFiniteArrays | None
) -> tuple[DataFile, list[Shard]]:
    """Returns the file's entry, and a shard for each piece. Non-finite arrays go into `flaws`."""
    header = header_of((piece.array, piece.info, piece.box) for piece in pieces)
    sums: Checksums = {}

    def content() -> Iterator[list[memoryview]]:
        yield [memoryview(header)]
        yield from _stream(pieces, sums, flaws)

    folder.write(name, content)
    shards, offset = [], len(header)
    for piece in pieces:
        shards.append(Shard(piece.box, name, offset, sums[piece]))
        offset += piece.size
    return DataFile(offset, len(header), checksum(header)), shards


def header_of(pieces: Iterable[tuple[str, ArrayInfo, Box]]) -> bytes:
    tensors = (
        (
            _tensor_name(array, info, box),
            info.dtype,
            boxes.shape_of(box),
            boxes.volume(box) * info.item_size,
        )
        for array, info, box in pieces
    )
    return encode_header(tensors, {"format": "pt", "elaunch": str(manifest.VERSION)})


def checksums_of(pieces: list[Piece], flaws: NonFiniteArrays | None) -> Checksums:
    sums: Checksums = {}
    for _ in _stream(pieces, sums, flaws):
        pass
    return sums


def _stream(
    pieces: list[Piece], sums: Checksums, flaws: NonFiniteArrays | None
) -> Iterator[list[memoryview]]:
    """Yield the pieces' bytes in batches, and note their checksums in `sums`."""
    sums.update((piece, []) for piece in pieces)
    batches = pipeline.batched(chunks_of(pieces), WriteChunk.size)
    work = functools.partial(prepare, flaws is not None)
    for prepared in pipeline.overlap(work, batches, _THREADS):
        for piece, _, digest, found in prepared:
            sums[piece].append(digest)
            if found and flaws is not None:
                flaws[piece.array] = flaws.get(piece.array, 0) | found
        yield [data for _, data, _, _ in prepared]


def chunks_of(pieces: list[Piece]) -> Iterator[WriteChunk]:
    for piece in pieces:
        length, stride = piece.size // piece.item_size, manifest.chunk_length(piece.item_size)
        for low in range(0, length, stride):
            yield WriteChunk(piece, low, min(low + stride, length))


def prepare(
    scan: bool, batch: list[WriteChunk], scratch: memoryview
) -> list[tuple[Piece, memoryview, str, int]]:
    """Each chunk's piece, bytes, checksum and flaws."""
    prepared = []
    for chunk in batch:
        piece = chunk.piece
        data = piece.block.window(piece.box, chunk.low, chunk.high)
        if data is None:
            data = scratch[: chunk.size()]
            for box in boxes.span(piece.box, chunk.low, chunk.high):
                out = as_raw(scratch, box, piece.item_size)
                piece.block.read(box, out)
                scratch = scratch[out.nbytes :]
        found = find_non_finite(data, piece.info.dtype) if scan else 0
        prepared.append((piece, data, checksum(data), found))
    return prepared


def _tensor_name(array: str, info: ArrayInfo, box: Box) -> str:
    if box == boxes.whole(info.shape):
        return array
    return f"{array}[{','.join(f'{start}:{stop}' for start, stop in box)}]"
