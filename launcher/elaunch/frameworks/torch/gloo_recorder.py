"""A flight recorder for gloo, which has none before torch 2.8.

Every collective passes through torch's dispatcher, including those that DDP issues from C++. A
kernel that is registered there records the collective and redispatches it.
"""

import collections
import functools
import sys
import threading
import time
from types import CodeType, FrameType
from typing import Any

from elaunch.frameworks.call_history import Site, place_of
from elaunch.frameworks.torch.flight_recorder import (
    DEFAULT_SIZE,
    FlightRecord,
    FlightTrace,
    GroupStatus,
)

# Sends and receives are left out: `TransferTracker` follows them.
_NAMES = {
    "allreduce_": "all_reduce",
    "allreduce_coalesced_": "allreduce_coalesced",
    "allgather_": "all_gather",
    "_allgather_base_": "all_gather",
    "allgather_coalesced_": "all_gather",
    "allgather_into_tensor_coalesced_": "all_gather",
    "alltoall_": "all_to_all",
    "alltoall_base_": "all_to_all",
    "barrier": "barrier",
    "broadcast_": "broadcast",
    "gather_": "gather",
    "reduce_": "reduce",
    "reduce_scatter_": "reduce_scatter",
    "_reduce_scatter_base_": "reduce_scatter",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter",
    "scatter_": "scatter",
}


class GlooRecorder:
    def __init__(self, torch: Any) -> None:
        self._torch, self._dist = torch, torch.distributed
        self._lock = threading.Lock()
        self._counts: collections.Counter[str] = collections.Counter()  # by group
        self._records: collections.deque[FlightRecord] = collections.deque(maxlen=DEFAULT_SIZE)
        # For each record, the code and the instruction of each frame that led to it.
        self._stacks: collections.deque[list[tuple[CodeType, int]]]
        self._stacks = collections.deque(maxlen=DEFAULT_SIZE)
        self._unfinished: list[tuple[FlightRecord, Any]] = []  # Each record has its future.
        # The kernels stay registered while this object lives.
        self._library = torch.library.Library("c10d", "IMPL")
        for operator, name in _NAMES.items():
            self._intercept(operator, name)

    def trace(self, with_records: bool) -> FlightTrace:
        with self._lock:
            self._retire()
            behind = collections.Counter(record.group for record, _ in self._unfinished)
            status = {group: GroupStatus(n, n - behind[group]) for group, n in self._counts.items()}
            return FlightTrace(status, entries=list(self._records) if with_records else [])

    def sites(self, group: str) -> dict[int, Site]:
        """Return where the group's collectives were called, by number."""
        with self._lock:
            recorded = list(zip(self._records, self._stacks, strict=True))
        place = functools.cache(place_of)
        return {
            record.collective_seq_id: tuple(place(*frame) for frame in reversed(stack))
            for record, stack in recorded
            if record.group == group
        }

    def _intercept(self, operator: str, name: str) -> None:
        native, original = self._torch._C, getattr(self._torch.ops.c10d, operator).default
        # BackendSelect is the only key that every call has, even under `inference_mode`.
        below = native._dispatch_keyset_full_after(native.DispatchKey.BackendSelect)
        group_at = [argument.name for argument in original._schema.arguments].index("process_group")

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            result = original.redispatch(keys & below, *args, **kwargs)
            if keys.has(native.DispatchKey.CPU):
                work = result[-1] if isinstance(result, tuple) else result
                self._note(name, args[group_at], args[0], work)
            return result

        untraced = self._torch._disable_dynamo(kernel)
        self._library.impl(operator, untraced, "BackendSelect", with_keyset=True)

    def _note(self, name: str, boxed_group: Any, tensors: Any, boxed_work: Any) -> None:
        try:
            group = self._dist.ProcessGroup.unbox(boxed_group).group_name
            future = self._dist.Work.unbox(boxed_work).get_future()
        except RuntimeError:  # The group has no name or is not gloo's, so no rank can record it.
            return
        tensors = tensors if name in ("all_reduce", "broadcast", "reduce") else []
        sizes = [list(tensor.shape) for tensor in tensors]
        dtypes = [str(tensor.dtype).removeprefix("torch.") for tensor in tensors]
        with self._lock:
            self._retire()
            self._counts[group] += 1
            record = FlightRecord(f"gloo:{name}", (group, ""), self._counts[group])
            record.input_sizes, record.input_dtypes = sizes, dtypes
            record.time_created_ns = time.time_ns()
            self._records.append(record)
            self._stacks.append(_stack(sys._getframe()))
            self._unfinished.append((record, future))

    def _retire(self) -> None:
        for record, future in self._unfinished:
            record.retired = future.done()
        self._unfinished = [each for each in self._unfinished if not each[0].retired]


def _stack(frame: FrameType | None) -> list[tuple[CodeType, int]]:
    stack = []
    while frame:
        stack.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return stack
