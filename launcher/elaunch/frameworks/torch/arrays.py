"""The checkpoint adapter for torch tensors, on the host or a device, including DTensors."""

import functools
import operator
import sys
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from elaunch.checkpoint import boxes, device_digests, manifest
from elaunch.checkpoint.arrays import (
    AddressGetter,
    Block,
    Holders,
    HostBlock,
    LoadTarget,
    Raw,
    Summary,
    raw_dtype,
)
from elaunch.checkpoint.boxes import Box
from elaunch.checkpoint.containers import is_registered, shape_of
from elaunch.checkpoint.errors import CheckpointError
from elaunch.checkpoint.manifest import CHUNK_BYTES, ArrayInfo
from elaunch.frameworks.torch import meshes

_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_STAGING = threading.local()
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_LAYOUT: list[Callable[[Any], Any]] = [
    *(torch.Tensor.data_ptr, torch.Tensor.stride, torch.Tensor.is_conj, torch.Tensor.is_neg),
    *map(operator.attrgetter, ("shape", "dtype")),
]
_DTENSORS = "torch.distributed.tensor"
_ON_DEVICE = "device"
SPARSE_LAYOUTS = (
    torch.sparse_coo,
    torch.sparse_csr,
    torch.sparse_csc,
    torch.sparse_bsr,
    torch.sparse_bsc,
)


class TorchDeviceBlock(Block):
    """Copies one box at a time through a thread-local buffer, which is pinned for a GPU."""

    def __init__(self, box: Box, holders: Holders, tensor: torch.Tensor) -> None:
        super().__init__(box, holders)
        self.tensor = tensor

    def read(self, box: Box, out: Raw) -> None:
        staging = self._staging(box)
        with torch.inference_mode():
            staging.copy_(self.tensor[boxes.index(box, self.box)])
        out[...] = _as_numpy(staging).view(out.dtype)

    def write(self, box: Box, values: Raw) -> None:
        staging = self._staging(box)
        _as_numpy(staging).view(values.dtype)[...] = values
        with torch.inference_mode():
            self.tensor[boxes.index(box, self.box)].copy_(staging)

    def by_device(self) -> Mapping[Hashable, Block]:
        return {self.tensor.device: self}

    @property
    def summarizes(self) -> bool:
        return not (self.tensor.is_complex() or self.tensor.is_neg())

    def summarize(self, slabs: Sequence[Box], kind: Summary) -> Callable[[], Raw]:
        reduce = _row_sums if kind == "row sums" else _extremes
        with torch.inference_mode():
            words = self.tensor.detach().view(_SIGNED[self.tensor.element_size()])
            parts = [part for slab in slabs for part in reduce(words[boxes.index(slab, self.box)])]
            result = torch.cat(parts)
        return lambda: result.cpu().numpy()

    def _staging(self, box: Box) -> torch.Tensor:
        pinned = self.tensor.is_cuda
        buffers, name = vars(_STAGING), "pinned" if pinned else "pageable"
        if name not in buffers:
            buffers[name] = torch.empty(
                CHUNK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=pinned
            )
        memory: torch.Tensor = buffers[name].view(self.tensor.dtype)
        return memory[: boxes.volume(box)].view(boxes.shape_of(box))


def _row_sums(words: torch.Tensor) -> list[torch.Tensor]:
    flat, multipliers = words.reshape(-1), _multipliers_on(words.device)
    rows, rest = divmod(len(flat), len(multipliers))
    parts = [flat[: len(flat) - rest].view(rows, len(multipliers))] if rows else []
    parts += [flat[-rest:].view(1, rest)] if rest else []
    return [(part * multipliers[: part.shape[1]]).sum(dim=1) for part in parts]


def _extremes(words: torch.Tensor) -> list[torch.Tensor]:
    sign = torch.iinfo(words.dtype).min
    return [words.max().view(1), (words ^ sign).max().view(1) ^ sign]


@functools.cache
def _multipliers_on(device: torch.device) -> torch.Tensor:
    return torch.from_numpy(device_digests.multipliers()).to(device)


def is_array(value: Any) -> bool:
    """False also for the tensors that `composite` takes apart."""
    if type(value) in _PLAIN:
        return value.layout is torch.strided or value.layout not in SPARSE_LAYOUTS
    if not isinstance(value, torch.Tensor) or is_registered(value):
        return False
    if torch.nn.parameter.is_lazy(value):
        return True
    local = value._local_tensor if is_dtensor(value) else value  # type: ignore[attr-defined]
    if hasattr(local, "wait"):  # the result of a collective
        return True
    return local.is_nested or not (
        hasattr(local, "__tensor_flatten__") or local.layout in SPARSE_LAYOUTS
    )


def describe(tensor: Any) -> ArrayInfo:
    if type(tensor) is torch.Tensor and tensor.layout is torch.strided and _has_data(tensor):
        return _dense_info(tensor.dtype, tensor.shape)
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError("a nested or MKL-DNN tensor; store it dense, or store its parts")
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        raise TypeError("a tensor with no data; materialize it first")
    if is_dtensor(tensor):
        meshes.remember(tensor.device_mesh)
        if any(placement.is_partial() for placement in tensor.placements):
            raise TypeError("a DTensor with a pending reduction; redistribute it first")
    elif type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(
            f"a {type(tensor).__name__}, which has no __tensor_flatten__; "
            "pass its class to elaunch.register_type"
        )
    return _dense_info(tensor.dtype, tensor.shape)


def _has_data(tensor: torch.Tensor) -> bool:
    return not (tensor.is_meta or tensor.is_nested)


@functools.lru_cache(maxsize=1024)
def _dense_info(dtype: torch.dtype, shape: torch.Size) -> ArrayInfo:
    name = str(dtype).removeprefix("torch.")
    if not manifest.item_size(name):
        raise TypeError(f"a tensor of dtype {name}")
    return ArrayInfo("torch", name, tuple(shape))


def identity(tensor: torch.Tensor) -> Hashable | None:
    if type(tensor) is not torch.Tensor and torch.nn.parameter.is_lazy(tensor):
        return id(tensor)
    local = local_part(tensor)
    # An empty shard has no address, so its storage identifies it.
    memory = local.data_ptr() if local.numel() else -local.untyped_storage()._cdata
    flags = local.get_device(), local.is_conj(), local.is_neg(), tensor.dtype
    return memory, *flags, *tensor.shape, *local.stride()


def signatures(tensors: list[Any]) -> Any:
    specs = None
    if is_dtensor(tensors[0]):
        specs, tensors = [it._spec for it in tensors], [it._local_tensor for it in tensors]
        if not {*map(type, tensors)} <= {*_PLAIN}:
            return None
    if type(tensors[0]) not in _PLAIN:
        return None
    try:
        return specs, [[*map(read, tensors)] for read in _LAYOUT]
    except RuntimeError:  # A sparse tensor has no address.
        return None


def address_getter(tensor: Any) -> AddressGetter | None:
    is_plain = type(tensor) in _PLAIN and on_host(tensor) and tensor.is_contiguous()
    return torch.Tensor.data_ptr if is_plain else None


def is_split(tensor: Any) -> bool:
    return is_dtensor(tensor) and any(
        not placement.is_replicate() and tensor.device_mesh.size(axis) > 1
        for axis, placement in enumerate(tensor.placements)
    )


def first_rank(tensor: Any) -> int:
    return int(tensor.device_mesh.mesh.min())


def place(tensor: Any) -> str:
    if is_dtensor(tensor):
        return meshes.describe(tensor)
    return "" if tensor.is_cpu else _ON_DEVICE


def blocks(tensor: Any) -> list[Block]:
    box: Box = boxes.whole(tuple(tensor.shape))
    holders: Holders = None
    if is_dtensor(tensor):
        if tensor.device_mesh.get_coordinate() is None:
            return []
        box, holders = _locate(tensor) if tensor.numel() else (box, None)
    return [block_of(box, holders, local_part(tensor))]


def block_of(box: Box, holders: Holders, local: torch.Tensor) -> Block:
    if on_host(local):
        return HostBlock(box, holders, local, _as_numpy)
    if not local.is_cpu:
        # Other threads do the copying, on streams that are not synchronized with the caller's.
        torch.get_device_module(local.device).synchronize(local.device)
    return TorchDeviceBlock(box, holders, local)


def on_host(tensor: torch.Tensor) -> bool:
    """Whether the tensor's memory can be used directly. A lazily negated view's memory cannot."""
    return tensor.is_cpu and not tensor.is_conj() and not tensor.is_neg()


def target_like(tensor: torch.Tensor, info: ArrayInfo) -> LoadTarget:
    if any(
        length > 1 and not stride
        for length, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ):
        tensor = torch.empty_like(tensor)  # An expanded view has no memory for its own elements.
    return LoadTarget(blocks(tensor), lambda: tensor)


def new_target(info: ArrayInfo, beside: Any, place: str) -> LoadTarget:
    dtype = getattr(torch, info.dtype, None)
    if not isinstance(dtype, torch.dtype):
        raise CheckpointError(f"this version of torch has no dtype {info.dtype}")
    if is_array(beside) and shape_of(beside) == info.shape:
        tensor = torch.empty_like(beside, dtype=dtype, requires_grad=False)
    elif layout := meshes.find(place):
        tensor = sys.modules[_DTENSORS].empty(info.shape, dtype=dtype, **layout)
    else:
        on_device = place == _ON_DEVICE and torch.accelerator.is_available()
        device = torch.accelerator.current_accelerator() if on_device else "cpu"
        tensor = torch.empty(info.shape, dtype=dtype, device=device)
    return target_like(tensor, info)


class _Memory:
    """Shows a tensor's memory to NumPy.

    `Tensor.numpy` would forbid resizing the tensor from then on, which observers and FSDP do.
    """

    __slots__ = ("__array_interface__", "_tensor")

    def __init__(self, tensor: torch.Tensor) -> None:
        size, self._tensor = tensor.element_size(), tensor
        strides = None if tensor.is_contiguous() else tuple(size * n for n in tensor.stride())
        self.__array_interface__ = {
            "version": 3,
            "typestr": raw_dtype(size).str,
            "shape": tuple(tensor.shape),
            "strides": strides,
            "data": (tensor.data_ptr(), False),
        }


def _as_numpy(tensor: torch.Tensor) -> Raw:
    if not tensor.numel():
        return np.empty(tensor.shape, raw_dtype(tensor.element_size()))
    if not tensor.data_ptr():
        raise TypeError("cannot store a tensor whose memory has been freed")
    return np.asarray(_Memory(tensor))


def is_dtensor(tensor: torch.Tensor) -> bool:
    if type(tensor) is torch.Tensor:
        return False
    module = sys.modules.get(_DTENSORS)
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Any) -> torch.Tensor:
    local: torch.Tensor = tensor
    if is_dtensor(tensor):
        local = tensor.detach().to_local()
        # The result of a collective may not have arrived yet.
        local = local.wait() if hasattr(local, "wait") else local
    return local


def _locate(tensor: Any) -> tuple[Box, Holders]:
    """Return the box of this rank's shard, and the ranks that hold the same shard."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    mesh, placements = tensor.device_mesh, tensor.placements
    shape, start = compute_local_shape_and_global_offset(tensor.shape, mesh, placements)
    line = tuple(
        slice(None) if placement.is_replicate() else position
        for placement, position in zip(placements, mesh.get_coordinate(), strict=True)
    )
    box = tuple((low, low + length) for low, length in zip(start, shape, strict=True))
    return box, tuple(sorted(mesh.mesh[line].flatten().tolist()))
