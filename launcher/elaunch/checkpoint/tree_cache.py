"""Lets a job's snapshots reuse the work of flattening the parts of a tree that have not changed.

A *run* is a sequence of a container's children that hold nothing but arrays. It is unchanged if it
has the same keys and each array has the same signature, which is far quicker to check than a walk.

The cache holds no array between two snapshots, since that would keep freed memory alive. Its blocks
look their arrays up by name when they are read.
"""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from elaunch.checkpoint.arrays import Adapter, AddressGetter, Block, Raw, Summary, adapter_of
from elaunch.checkpoint.boxes import Box
from elaunch.checkpoint.flat_tree import Leaf
from elaunch.checkpoint.tree_nodes import MAX_DEPTH, ModuleBuffer, Node, PerRank

_MIN_ARRAYS = 4  # A shorter run is walked as quickly as it is checked.
_NEVER_ARRAYS = frozenset([str, int, float, bool, type(None), PerRank])  # Common, so tested first.


@dataclass(frozen=True)
class Run:
    keys: list[Any]
    skeleton: list[Any]  # Everything below the keys but the arrays.
    arrays: list[Any]


@dataclass(frozen=True)
class WalkedRun:
    """What walking a run has added to a flat tree."""

    items: list[Any]
    names: list[str]  # For each array, its leaf.
    leaves: dict[str, Leaf]
    per_rank: dict[str, Node]
    seen: dict[Hashable, tuple[str, Any]]


class TreeCache:
    def __init__(self) -> None:
        self.arrays: dict[str, Any] = {}  # by leaf, during a snapshot
        self._blocks: dict[str, list[Block]] = {}  # by leaf, during a snapshot
        self._adapters: dict[type, Adapter] = {}
        # Each list has two dicts: the entries of the last snapshot, and those of this one.
        self._runs: list[dict[Hashable, tuple[Any, WalkedRun]]] = [{}, {}]
        self._leaves: list[dict[str, tuple[Any, Leaf]]] = [{}, {}]

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[None]:
        """Trees that are flattened with this cache can be read only inside this block."""
        try:
            yield
        finally:
            self.arrays, self._blocks = {}, {}
            self._runs, self._leaves = [self._runs[1], {}], [self._leaves[1], {}]

    def runs_of(self, children: Mapping[Any, Any]) -> Iterator[tuple[int, Run]]:
        """Yield each run that is worth caching, with the position of its first child."""
        keys: list[Any] = []
        skeleton: list[Any] = []
        arrays: list[Any] = []
        for position, (key, child) in enumerate(children.items()):
            if type(child) in self._adapters:
                skeleton.append(None)
                arrays.append(child)
            else:
                marks = len(skeleton), len(arrays)
                if not self._gather(child, skeleton, arrays, 0):
                    if marks[1] >= _MIN_ARRAYS:
                        run = Run(keys, skeleton[: marks[0]], arrays[: marks[1]])
                        yield position - len(keys), run
                    keys, skeleton, arrays = [], [], []
                    continue
            keys.append(key)
        if len(arrays) >= _MIN_ARRAYS:
            yield len(children) - len(keys), Run(keys, skeleton, arrays)

    def _gather(self, value: Any, skeleton: list[Any], arrays: list[Any], depth: int) -> bool:
        kind = type(value)
        if kind is dict or kind is list or kind is tuple:
            skeleton.append(tuple(value) if kind is dict else (kind, len(value)))
            for child in value.values() if kind is dict else value:
                if type(child) in self._adapters:
                    skeleton.append(None)
                    arrays.append(child)
                elif depth > MAX_DEPTH or not self._gather(child, skeleton, arrays, depth + 1):
                    return False
            return True
        if kind is ModuleBuffer:
            skeleton.append(value.by_rank)
            return self._gather(value.value, skeleton, arrays, depth + 1)
        if kind not in self._adapters:
            if kind in _NEVER_ARRAYS or not (adapter := adapter_of(value)):
                return False
            self._adapters[kind] = adapter
        skeleton.append(None)
        arrays.append(value)
        return True

    def signature_of(self, run: Run) -> Any:
        """Return None for a run that must be walked."""
        signatures: list[Any] = [run.keys, run.skeleton]
        for kind, arrays in itertools.groupby(run.arrays, type):
            if (found := self._adapters[kind].signatures(list(arrays))) is None:
                return None
            signatures.append(found)
        return signatures

    def find(self, key: Hashable, signature: Any) -> WalkedRun | None:
        known, walked = self._runs[0].get(key, (None, None))
        return walked if known == signature else None

    def keep(self, key: Hashable, signature: Any, walked: WalkedRun, arrays: list[Any]) -> None:
        self._runs[1][key] = signature, walked
        self.arrays.update(zip(walked.names, arrays, strict=True))

    def stand_in(self, name: str, leaf: Leaf, adapter: Adapter, array: Any) -> Leaf:
        """Return a leaf that does not hold the array. Reuse the last snapshot's if it matches."""
        self.arrays[name], self._blocks[name] = array, leaf.blocks
        blocks = [(it.box, it.holders, it.summarizes, type(it)) for it in leaf.blocks]
        address = adapter.address_getter(array)
        layout = leaf.info, leaf.copies, leaf.private, blocks, address, adapter
        known, substitute = self._leaves[0].get(name, (None, leaf))
        if known != layout:
            numbered = enumerate(leaf.blocks)
            late = [_LateBlock(self, name, adapter, n, it, address) for n, it in numbered]
            substitute = replace(leaf, blocks=[*late])
        self._leaves[1][name] = layout, substitute
        return substitute

    def blocks_of(self, name: str, adapter: Adapter) -> list[Block]:
        if name not in self._blocks:
            self._blocks[name] = adapter.blocks(self.arrays[name])
        return self._blocks[name]


class _LateBlock(Block):
    """A block of whichever array has this name in the current snapshot."""

    __slots__ = ("_adapter", "_address", "_cache", "_name", "_number", "_summarizes")

    def __init__(
        self,
        cache: TreeCache,
        name: str,
        adapter: Adapter,
        number: int,
        like: Block,
        address: AddressGetter | None,
    ) -> None:
        super().__init__(like.box, like.holders)
        self._cache, self._name, self._adapter, self._number = cache, name, adapter, number
        self._summarizes, self._address = like.summarizes, address

    def resolved(self) -> Block:
        return self._cache.blocks_of(self._name, self._adapter)[self._number]

    def address(self) -> int | None:
        return self._address(self._cache.arrays[self._name]) if self._address else None

    def read(self, box: Box, out: Raw) -> None:
        self.resolved().read(box, out)

    def window(self, box: Box, low: int, high: int) -> memoryview | None:
        return self.resolved().window(box, low, high)

    @property
    def summarizes(self) -> bool:
        return self._summarizes

    def summarize(self, slabs: Sequence[Box], kind: Summary) -> Callable[[], Raw]:
        return self.resolved().summarize(slabs, kind)
