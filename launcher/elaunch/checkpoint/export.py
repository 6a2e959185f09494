"""Exports a subtree of a checkpoint as one plain safetensors file, without any framework."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from elaunch.checkpoint import boxes, loading, manifest, reader, tree_nodes
from elaunch.checkpoint.arrays import HostBlock, Raw, raw_dtype
from elaunch.checkpoint.boxes import Box
from elaunch.checkpoint.errors import StateMismatch
from elaunch.checkpoint.group import Group
from elaunch.checkpoint.manifest import Manifest
from elaunch.checkpoint.storage import Folder, open_folder
from elaunch.checkpoint.tree_nodes import Node
from elaunch.checkpoint.writer import encode_header

_WINDOW_BYTES = 16 << 20


@dataclass(frozen=True)
class Exported:
    tensors: int
    size: int
    left_out: list[str]  # The paths of the values that are not arrays.


def export(folder: Folder, path: str, output: Path) -> loading.Loaded[Exported]:
    """Stream the subtree at `path` to `output`, which appears atomically.

    Nested keys are joined with dots, as in a torch state dict.
    """
    draft = output.with_name(f".{output.name}.draft")

    def attempt(candidate: Folder) -> tuple[Manifest, Exported]:
        stored = reader.open_checkpoint(candidate)
        leaves = list(_leaves(loading.subtree(stored.tree, path), ""))
        tensors = [
            (key, node.name) for key, node in leaves if isinstance(node, tree_nodes.ArrayNode)
        ]
        if not tensors:
            raise StateMismatch(f"{path or 'the tree'} holds no arrays")
        # The widest elements go first, which keeps every tensor aligned.
        tensors.sort(key=lambda tensor: -stored.arrays[tensor[1]].item_size)
        infos = [(key or path or "value", stored.arrays[name]) for key, name in tensors]
        for key, info in infos:
            if manifest.as_safetensors(info.dtype, ())[1]:
                raise StateMismatch(
                    f"safetensors has no {info.dtype} for {key}; export a subtree without it"
                )
        header = encode_header(((k, i.dtype, i.shape, i.size) for k, i in infos), {"format": "pt"})

        def content() -> Iterator[list[memoryview]]:
            yield [memoryview(header)]
            yield from _data(candidate, stored, [name for _, name in tensors])

        open_folder(draft.parent).write(draft.name, content)
        left_out = [key for key, node in leaves if not isinstance(node, tree_nodes.ArrayNode)]
        return stored, Exported(len(tensors), draft.stat().st_size, left_out)

    try:
        exported = loading.first_good(folder, Group(), attempt)
        draft.replace(output)
    finally:
        open_folder(draft.parent).remove(draft.name)
    return exported


def _leaves(node: Node, key: str) -> Iterator[tuple[str, Node]]:
    if isinstance(node, tree_nodes.PerRankNode) and node.buffer:
        node = node.ranks[0]
    if not isinstance(node, tree_nodes.BRANCHES):
        yield key, node
    for label, child in tree_nodes.children(node):
        yield from _leaves(child, f"{key}.{label}" if key else label)


def _data(folder: Folder, stored: Manifest, names: list[str]) -> Iterator[list[memoryview]]:
    window: list[tuple[str, list[HostBlock]]] = []
    memories: list[Raw] = []
    size = 0

    def flush() -> Iterator[list[memoryview]]:
        reader.read_arrays(folder, stored, window)
        yield from ([memory.reshape(-1).view(np.uint8).data] for memory in memories)
        window.clear()
        memories.clear()

    for name, box, item_size in _slabs(stored, names):
        if size + boxes.volume(box) * item_size > _WINDOW_BYTES:
            yield from flush()
            size = 0
        memory = np.empty(boxes.shape_of(box), raw_dtype(item_size))
        window.append((name, [HostBlock(box, None, memory)]))
        memories.append(memory)
        size += memory.nbytes
    yield from flush()


def _slabs(stored: Manifest, names: list[str]) -> Iterator[tuple[str, Box, int]]:
    """Yield the arrays in C order, in boxes that are no larger than the window."""
    for name in names:
        info = stored.arrays[name]
        whole, item_size = boxes.whole(info.shape), info.item_size
        length, stride = boxes.volume(whole), _WINDOW_BYTES // item_size
        for low in range(0, length, stride):
            for box in boxes.span(whole, low, min(low + stride, length)):
                yield name, box, item_size
