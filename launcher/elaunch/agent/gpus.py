"""GPU memory and errors, where NVML is installed. It makes no CUDA context."""

import contextlib
from typing import Any

import pynvml

from elaunch.text import count, format_size

_MOST_EVENTS = 20


class Gpus:
    def __init__(self) -> None:
        self._handles: list[Any] = []
        self._events: Any = None
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            for index in range(pynvml.nvmlDeviceGetCount()):
                self._handles.append(self._handle(index))
            self._events = pynvml.nvmlEventSetCreate()
            for handle in filter(None, self._handles):
                with contextlib.suppress(pynvml.NVMLError):
                    kind = pynvml.nvmlEventTypeXidCriticalError
                    pynvml.nvmlDeviceRegisterEvents(handle, kind, self._events)

    def states(self) -> list[str]:
        return [f"GPU {index}: {_state(handle)}" for index, handle in enumerate(self._handles)]

    def faults(self, visible: str | None) -> list[str]:
        """Of those that CUDA_VISIBLE_DEVICES names by number, or of all."""
        named = [word.strip() for word in (visible or "").split(",")]
        return [
            f"GPU {index}: {fault}"
            for index, handle in enumerate(self._handles)
            if (visible is None or str(index) in named) and (fault := _fault(handle))
        ]

    def new_errors(self) -> list[str]:
        """The driver's Xid errors since the last call."""
        errors: list[str] = []
        with contextlib.suppress(pynvml.NVMLError):  # with none left, the wait times out
            while self._events is not None and len(errors) < _MOST_EVENTS:
                event = pynvml.nvmlEventSetWait(self._events, 0)
                index = pynvml.nvmlDeviceGetIndex(event.device)
                errors.append(f"GPU {index} reported Xid {event.eventData}")
        return errors

    @staticmethod
    def _handle(index: int) -> Any:
        try:
            return pynvml.nvmlDeviceGetHandleByIndex(index)
        except pynvml.NVMLError:
            return None


def _state(handle: Any) -> str:
    parts = [_fault(handle)]
    with contextlib.suppress(pynvml.NVMLError):
        if handle is not None:
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
            parts.insert(0, f"{format_size(memory.used)} of {format_size(memory.total)} used")
    return ", ".join(filter(None, parts))


def _fault(handle: Any) -> str | None:
    if handle is None:
        return "cannot be reached"
    try:
        pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        # Under MIG, or with memory that it shares with the host, a sound GPU may refuse to say.
        harmless = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_NO_PERMISSION)
        return None if error.value in harmless else str(error)
    with contextlib.suppress(pynvml.NVMLError):  # it has no ECC
        kind = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
        if errors := pynvml.nvmlDeviceGetTotalEccErrors(handle, kind, pynvml.NVML_VOLATILE_ECC):
            return count(errors, "uncorrected ECC error")
    return None
