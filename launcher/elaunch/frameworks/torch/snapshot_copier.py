"""Copies from torch's devices directly into a snapshot's memory, which is pinned for a GPU.

Only an optimizer's next step changes its state, so that copy overlaps with the next forward and
backward pass. Any code may change weights and buffers, so training waits for their copy.
"""

import contextlib
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from elaunch.checkpoint import boxes
from elaunch.checkpoint.arrays import Block
from elaunch.frameworks.torch import arrays
from elaunch.snapshots.copying import Placed

_Copy = tuple[torch.Tensor, torch.Tensor]  # (destination, source)


class TorchCopier:
    """Implements `copying.Copier`."""

    def __init__(self, on_wait: Callable[[float], None]) -> None:
        self._on_wait = on_wait
        # Optimizers that have stepped since the last snapshot.
        self._stepped: weakref.WeakSet[Any] = weakref.WeakSet()
        self._waiter: threading.Thread | None = None
        self._waiting_since: float | None = None
        self._overlaps = True
        self._streams: dict[torch.device, Any] = {}
        self._hook: object = None  # Registered on first use, as a CPU job never needs it.

    def takes(self, block: Block) -> bool:
        """Accept only contiguous tensors. A device would first make a dense copy of any other."""
        return isinstance(block, arrays.TorchDeviceBlock) and block.tensor.is_contiguous()

    def pin(self, region: memoryview) -> Callable[[], object]:
        if not torch.cuda.is_initialized():
            return lambda: None
        runtime = torch.cuda.cudart()
        address = torch.frombuffer(region, dtype=torch.uint8).data_ptr()
        status = runtime.cudaHostRegister(address, region.nbytes, 0)
        if int(status):
            # Clear the error, or the script's next kernel would raise it.
            with contextlib.suppress(RuntimeError):
                torch.zeros(1, device="cuda")
            raise OSError(f"cudaHostRegister: {runtime.cudaGetErrorString(status)}")
        return lambda: runtime.cudaHostUnregister(address)

    def copy(self, placed: Placed, region: memoryview, done: Callable[[bool, float], None]) -> None:
        self._hook = self._hook or register_optimizer_step_pre_hook(self._before_step)
        optimizer_state, memory = (
            self._optimizer_state(),
            torch.frombuffer(region, dtype=torch.uint8),
        )
        addresses = {arrays.local_part(each).data_ptr() for each in optimizer_state}
        now: list[_Copy] = []
        later: list[_Copy] = []
        for piece, offset in placed:
            assert isinstance(piece.block, arrays.TorchDeviceBlock)
            tensor = piece.block.tensor
            source = tensor.detach()[boxes.index(piece.box, piece.block.box)]
            place = memory[offset : offset + piece.size].view(source.dtype).view(source.shape)
            (later if tensor.data_ptr() in addresses else now).append((place, source))
        for event in self._begin(now):
            event.synchronize()
        if not later:
            done(True, 0.0)
            return
        versions, events = [each._version for each in optimizer_state], self._begin(later)

        def finish() -> None:
            for event in events:
                event.synchronize()
            self._overlaps = versions == [each._version for each in optimizer_state]
            since = self._waiting_since
            done(self._overlaps, 0.0 if since is None else time.monotonic() - since)

        self._waiter = threading.Thread(target=finish, name="elaunch-snapshot")
        self._waiter.start()

    def wait(self) -> float:
        waiter, self._waiter = self._waiter, None
        if waiter is None or not waiter.is_alive():
            return 0.0
        # Python runs ahead of the devices. Time in which they still run the backward pass is not
        # lost.
        for device in self._streams:
            module: Any = torch.get_device_module(device)
            caught_up = module.Event()
            caught_up.record(module.current_stream(device))
            caught_up.synchronize()
        self._waiting_since = since = time.monotonic()
        waiter.join()
        self._waiting_since = None
        return time.monotonic() - since

    def _before_step(self, optimizer: Any, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._stepped.add(optimizer)
            if waited := self.wait():
                self._on_wait(waited)

    def _optimizer_state(self) -> list[torch.Tensor]:
        """Return the state of the optimizers whose next step will wait for the copy.

        A step that is compiled, or replayed as a CUDA graph, does not call the hook that waits.
        """
        optimizers, self._stepped = list(self._stepped), weakref.WeakSet()
        return [
            value
            for optimizer in (optimizers if self._overlaps else ())
            if not any(group.get("capturable") for group in optimizer.param_groups)
            for state in optimizer.state.values()
            for value in (state.values() if isinstance(state, dict) else ())
            if torch.is_tensor(value) and not value.is_inference()
        ]

    def _begin(self, copies: list[_Copy]) -> list[Any]:
        """Start the copies. The devices are idle, because `arrays.blocks` has synchronized them."""
        events = []
        for device in {source.device for _, source in copies}:
            module: Any = torch.get_device_module(device)
            if device not in self._streams:
                self._streams[device] = module.Stream(device)
            with module.stream(self._streams[device]), torch.no_grad():
                for place, source in copies:
                    if source.device == device:
                        place.copy_(source, non_blocking=True)
            events.append(module.Event())
            events[-1].record(self._streams[device])
        return events
