"""JAX arrays and PRNG keys, with any sharding."""

import contextlib
import functools
import threading
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from elaunch.checkpoint import boxes
from elaunch.checkpoint.arrays import of_numpy
from elaunch.checkpoint.arrays.blocks import Block, Holders, HostBlock, Raw, Target, info_of
from elaunch.checkpoint.boxes import Box
from elaunch.checkpoint.errors import CheckpointError
from elaunch.checkpoint.manifest import ArrayInfo

_SMALL_BYTES = 1 << 20
_ALIGNMENT = 64  # the CPU back end adopts a host buffer without a copy only if it is aligned so


# The offsets are traced, so that a shape is compiled once and not once per chunk.
_take = jax.jit(jax.lax.dynamic_slice, static_argnums=2)
_put = jax.jit(jax.lax.dynamic_update_slice, donate_argnums=0)


class DeviceBlock(Block):
    def __init__(self, box: Box, holders: Holders, data: jax.Array) -> None:
        super().__init__(box, holders)
        self.data = data
        self._lock = threading.Lock()

    def read(self, box: Box, out: Raw) -> None:
        frame = self._frame(box)
        out[...] = self._fetch(frame).view(out.dtype)[boxes.index(box, frame)]

    def write(self, box: Box, values: Raw) -> None:
        frame = self._frame(box)
        with self._lock:
            if frame != box:
                framed = self._fetch(frame).view(values.dtype).copy()
                framed[boxes.index(box, frame)] = values
                values = framed
            self.data = _put(self.data, values.view(self.data.dtype), self._start(frame))
            self.data.block_until_ready()  # the caller reuses the memory of `values`

    def _fetch(self, box: Box) -> Raw:
        # An array keeps its host copy for life, so only a throwaway slice is ever converted.
        return np.asarray(_take(self.data, self._start(box), boxes.shape_of(box)))

    def _frame(self, box: Box) -> Box:
        """A slightly larger box in one of a few shapes, since each new shape is compiled."""
        frame, size = [], boxes.volume(box) * self.data.dtype.itemsize
        for (start, stop), (zero, end) in zip(box[::-1], self.box[::-1], strict=True):
            size //= stop - start
            length = end - zero
            if size * length > _SMALL_BYTES:
                length = min(length, 1 << (stop - start - 1).bit_length())
            size *= length
            first = min(start, end - length)
            frame.append((first, first + length))
        return tuple(frame[::-1])

    def _start(self, box: Box) -> list[int]:
        return [start - zero for (start, _), (zero, _) in zip(box, self.box, strict=True)]


def describe(array: Any) -> ArrayInfo:
    if isinstance(array, jax.core.Tracer):
        raise TypeError("a traced value; save outside of jit")
    if _is_key(array):
        data = _key_data_shape(array.shape, array.dtype)
        concrete = isinstance(array, jax.Array)
        prng = str(jax.random.key_impl(array)) if concrete else str(array.dtype)
        return ArrayInfo("jax", data.dtype.name, data.shape, prng=prng)
    return info_of("jax", of_numpy.name_of(array.dtype), array.shape, weak=array.weak_type)


def identity(array: Any) -> Hashable | None:
    return None  # two leaves that shared a buffer could not both be donated


def is_split(array: Any) -> bool:
    sharding = _concrete(array.sharding)
    if sharding is None or sharding.is_fully_addressable:
        return False
    layout = _layout(sharding, array.shape).values()
    return not all(any(device in sharding.addressable_devices for device in on) for on in layout)


def blocks(array: Any) -> list[Block]:
    if not isinstance(array, jax.Array):
        raise TypeError("a ShapeDtypeStruct, which has no data")
    if array.is_deleted():
        raise TypeError("an array that was deleted or donated; pass the step's new state")
    array = jax.random.key_data(array) if _is_key(array) else array
    sharding = array.sharding
    if isinstance(sharding, jax.sharding.SingleDeviceSharding):
        local = {array.device: array}  # `addressable_shards` is slow, and stays cached
    else:
        local = {shard.device: shard.data for shard in array.addressable_shards}
    found: list[Block] = []
    for box, devices in _layout(sharding, array.shape).items():
        device = next((device for device in devices if device in local), None)
        if device is None:
            continue
        ranks = tuple(sorted({device.process_index for device in devices}))
        holders = None if sharding.is_fully_addressable else ranks
        if on_host(device):
            found.append(HostBlock(box, holders, local[device]))
        else:
            found.append(DeviceBlock(box, holders, local[device].block_until_ready()))
    return found


def on_host(device: Any) -> bool:
    return bool(device.platform == "cpu")


def target_like(array: Any, info: ArrayInfo) -> Target:
    data = jax.random.key_data(array) if _is_key(array) and isinstance(array, jax.Array) else array
    # An uncommitted array must stay so, or jit would refuse it beside arrays on a mesh.
    sharding = _concrete(data.sharding)
    if sharding is None or not getattr(data, "committed", True):
        return new_target(info, None)
    local = {
        box: mine
        for box, devices in _layout(sharding, info.shape).items()
        if (mine := [device for device in devices if device in sharding.addressable_devices])
    }
    parts = {box: _allocate(box, info, devices[0]) for box, devices in local.items()}

    def finish() -> Any:
        pieces = []
        for box, devices in local.items():
            piece = parts[box].finish()
            for device in devices:
                place = jax.sharding.SingleDeviceSharding(device, memory_kind=sharding.memory_kind)
                pieces.append(jax.device_put(piece, place))
        dtype = of_numpy.dtype_of(info.dtype)
        whole = jax.make_array_from_single_device_arrays(info.shape, sharding, pieces, dtype=dtype)
        return _dress(whole, info)

    return Target([part.blocks[0] for part in parts.values()], finish)


def new_target(info: ArrayInfo, beside: Any) -> Target:
    part = _allocate(boxes.whole(info.shape), info, None)
    return Target(part.blocks, lambda: _dress(part.finish(), info))


def _allocate(box: Box, info: ArrayInfo, device: Any) -> Target:
    dtype, shape = of_numpy.dtype_of(info.dtype), boxes.shape_of(box)
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise CheckpointError(f"the checkpoint holds {dtype} JAX arrays; set jax_enable_x64")
    if not on_host(device or jax.local_devices()[0]):
        block = DeviceBlock(box, None, jnp.zeros(shape, dtype, device=device))
        return Target([block], lambda: block.data)
    memory = np.empty(boxes.volume(box) * dtype.itemsize + _ALIGNMENT, np.uint8)
    host = np.ndarray(shape, dtype, memory, offset=-memory.ctypes.data % _ALIGNMENT)
    return Target([HostBlock(box, None, host)], lambda: jax.device_put(host, device))


def _dress(array: jax.Array, info: ArrayInfo) -> Any:
    """Give raw data back its key type or its weak type."""
    if info.prng:
        try:
            return jax.random.wrap_key_data(array, impl=info.prng)
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"cannot rebuild a {info.prng!r} PRNG key: {error}") from None
    if info.weak:
        # JAX has no public way to make an array weak. Without this it only promotes differently.
        with contextlib.suppress(ImportError, TypeError):
            from jax._src.lax.lax import _convert_element_type

            return _convert_element_type(array, array.dtype, weak_type=True)
    return array


def _concrete(sharding: Any) -> Any:
    """`eval_shape` under `set_mesh` gives shardings whose mesh has no devices."""
    abstract = getattr(sharding, "mesh", None)
    if not isinstance(abstract, jax.sharding.AbstractMesh):
        return sharding
    if abstract.empty:
        return None
    mesh = jax.sharding.get_mesh()
    if mesh.empty or mesh.shape != abstract.shape:
        raise CheckpointError(
            "`like` has an abstract mesh; load under jax.set_mesh of the real one"
        )
    return jax.sharding.NamedSharding(mesh, sharding.spec)


@functools.lru_cache(maxsize=64)
def _key_data_shape(shape: tuple[int, ...], dtype: Any) -> Any:
    return jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(shape, dtype))


def _is_key(array: Any) -> bool:
    return not isinstance(array.dtype, np.dtype)


@functools.lru_cache(maxsize=1024)
def _layout(sharding: Any, shape: tuple[int, ...]) -> dict[Box, list[Any]]:
    """Each distinct box of a sharded array, and the devices that hold it."""
    if 0 in shape:
        return {boxes.whole(shape): list(sharding.device_set)}
    layout: dict[Box, list[Any]] = {}
    for device, index in sharding.devices_indices_map(shape).items():
        box = tuple(axis.indices(length)[:2] for axis, length in zip(index, shape, strict=True))
        layout.setdefault(box, []).append(device)
    return layout
