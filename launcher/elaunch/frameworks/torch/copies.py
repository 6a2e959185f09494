"""Copies from torch's devices straight into a snapshot's memory, which is pinned for a GPU.

An optimizer's state is changed only by its next step, so its copy overlaps with the forward and
backward pass before that. Weights and buffers may be changed by anything, and are waited for.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from elaunch.checkpoint import boxes
from elaunch.checkpoint.snapshot.copying import Placed
from elaunch.frameworks.torch import arrays

_Copy = tuple[torch.Tensor, torch.Tensor]  # to, from


def is_direct(block: object) -> bool:
    """To copy a strided tensor whole, the device would first make a dense one of the same size."""
    return isinstance(block, arrays.DeviceBlock) and block.tensor.is_contiguous()


def pin(region: memoryview) -> Callable[[], object]:
    """Returns what undoes it. Where pinning is refused, copies are slower and still right."""
    if not torch.cuda.is_initialized():
        return lambda: None
    runtime = torch.cuda.cudart()
    address = torch.frombuffer(region, dtype=torch.uint8).data_ptr()
    if int(runtime.cudaHostRegister(address, region.nbytes, 0)):
        with contextlib.suppress(RuntimeError):  # or the script's next kernel would get the error
            torch.zeros(1, device="cuda")
        return lambda: None
    return lambda: runtime.cudaHostUnregister(address)


class Copier:
    def __init__(self) -> None:
        self._stepped: weakref.WeakSet[Any] = weakref.WeakSet()  # since the last snapshot
        self._waiter: threading.Thread | None = None
        self._overlaps = True
        self._streams: dict[torch.device, Any] = {}
        register_optimizer_step_pre_hook(self._before_step)

    def copy(self, placed: Placed, region: memoryview, done: Callable[[bool], None]) -> None:
        """`done` is told, perhaps later and on another thread, whether the copy is intact."""
        guarded, memory = self._guarded(), torch.frombuffer(region, dtype=torch.uint8)
        addresses = {arrays.local_part(each).data_ptr() for each in guarded}
        now: list[_Copy] = []
        later: list[_Copy] = []
        for piece, offset in placed:
            assert isinstance(piece.block, arrays.DeviceBlock)
            tensor = piece.block.tensor
            source = tensor.detach()[boxes.index(piece.box, piece.block.box)]
            place = memory[offset : offset + piece.size].view(source.dtype).view(source.shape)
            (later if tensor.data_ptr() in addresses else now).append((place, source))
        for event in self._begin(now):
            event.synchronize()
        if not later:
            done(True)
            return
        versions, events = [each._version for each in guarded], self._begin(later)

        def finish() -> None:
            for event in events:
                event.synchronize()
            self._overlaps = versions == [each._version for each in guarded]
            done(self._overlaps)

        self._waiter = threading.Thread(target=finish, name="elaunch-snapshot")
        self._waiter.start()

    def wait(self) -> None:
        if waiter := self._waiter:
            waiter.join()
            self._waiter = None

    def _before_step(self, optimizer: Any, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._stepped.add(optimizer)
            self.wait()

    def _guarded(self) -> list[torch.Tensor]:
        """A step that is compiled, or replayed as a CUDA graph, does not come through the hook."""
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
        """The devices are idle: taking the blocks has waited for them."""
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
