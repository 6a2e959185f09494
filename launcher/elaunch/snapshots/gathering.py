"""Putting a snapshot together from what the ranks' nodes hold of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec

from elaunch.checkpoint import manifest
from elaunch.checkpoint.errors import NoCheckpoint, ReplicaMismatch
from elaunch.checkpoint.group import Group
from elaunch.checkpoint.storage import Folder
from elaunch.snapshots import catalog, image

Fetch = Callable[[int, str, int, int], bytes]  # from a node: so many bytes of a file at an offset


class _NodeContents(msgspec.Struct):
    """What a node holds. Its first rank tells."""

    node: int
    rank: int
    catalogs: list[bytes]  # of own files
    files: list[str]
    has_common: bool


class _FileLocations(msgspec.Struct):
    nodes: dict[str, int]  # for each own file, one that has it
    holders: list[tuple[int, int]]  # the nodes with the common files, and their first ranks
    complete: bool  # every node has its image


@dataclass(frozen=True)
class GatheredSnapshot:
    folder: Folder
    manifest: manifest.Manifest
    from_peers: bool  # some node lacks the snapshot


def gather(
    group: Group, node: int, speaks: bool, images: Sequence[image.OpenImage], fetch: Fetch
) -> GatheredSnapshot:
    """Every rank calls this, and one of each node `speaks`. Raises NoCheckpoint on all."""
    common = next((each.image.common for each in images if each.image.common), None)
    own: list[bytes] = []  # on the leader

    def offer() -> _NodeContents | None:
        if not speaks:
            return None
        files = [n for each in images for n, file in each.image.files.items() if file.is_own]
        return _NodeContents(
            node, group.rank, [each.image.own for each in images], files, bool(common)
        )

    def locate(offers: list[_NodeContents | None]) -> _FileLocations:
        made = [each for each in offers if each]
        own.extend(dict.fromkeys(encoded for each in made for encoded in each.catalogs))
        holders = [(each.node, each.rank) for each in made if each.has_common]
        if not holders:
            raise NoCheckpoint("it was given up for want of memory")
        nodes = {name: each.node for each in made for name in each.files}
        return _FileLocations(nodes, holders, len(holders) == len(made))

    def assemble(commons: list[bytes | None]) -> bytes:
        try:
            return manifest.encode(catalog.assemble([*own, *filter(None, commons)]))
        except ReplicaMismatch as error:
            raise NoCheckpoint(str(error)) from None

    where = group.collect(offer, _NodeContents | None, locate, _FileLocations)
    tells = group.rank == where.holders[0][1]
    encoded = group.collect(lambda: common if tells else None, bytes | None, assemble, bytes)
    # Nodes that lack the common files each turn to another peer.
    source = where.holders[node % len(where.holders)][0]

    def read(name: str, offset: int, buffers: Sequence[memoryview]) -> None:
        for each in images:
            if name in each.image.files:
                return each.read(name, offset, buffers)
        size = sum(buffer.nbytes for buffer in buffers)
        data = memoryview(fetch(where.nodes.get(name, source), name, offset, size))
        for buffer in buffers:
            buffer[:], data = data[: buffer.nbytes], data[buffer.nbytes :]
        return None

    return GatheredSnapshot(image.folder_of(read), manifest.decode(encoded), not where.complete)
