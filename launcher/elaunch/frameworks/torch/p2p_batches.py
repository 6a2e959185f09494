"""Tracks the batches of sends and receives that ProcessGroupNCCL2 has not finished.

That back end's flight recorder retires each send or receive as soon as it is issued, and never
records the batch itself.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from elaunch.frameworks.torch import flight_recorder
from elaunch.frameworks.torch.cuda_graphs import CudaGraphs
from elaunch.frameworks.torch.flight_recorder import FlightRecord


@dataclass
class _P2PBatch:
    backend: str
    group: str
    began_ns: int
    issued_ns: int
    # The work object is not kept, because it holds the tensors and must not outlive its group.
    result: Any = None  # A future, or None while NCCL connects to the peers.

    def is_over(self) -> bool:
        return self.result is not None and self.result.done()


class P2PBatches:
    def __init__(self, graphs: CudaGraphs, on_failure: Callable[[Exception], None]) -> None:
        self._graphs, self._on_failure = graphs, on_failure
        self._began_ns: dict[str, int] = {}  # by group
        self._issued: list[_P2PBatch] = []

    def watch(self, process_group: Any) -> None:
        start, end = process_group._start_coalescing, process_group._end_coalescing

        def start_coalescing(group: Any, device: Any) -> Any:
            if _backend_of(group, device) in flight_recorder.HOOKED_NCCL:
                self._began_ns[group.group_name] = time.time_ns()
            return start(group, device)

        def end_coalescing(group: Any, device: Any) -> Any:
            backend = _backend_of(group, device)
            if backend not in flight_recorder.HOOKED_NCCL or self._graphs.is_capturing:
                return end(group, device)
            name = group.group_name
            batch = _P2PBatch(backend, name, self._began_ns.pop(name, 0), time.time_ns())
            self._issued = [*(each for each in self._issued if not each.is_over()), batch]
            try:
                work = end(group, device)
                batch.result = self._result_of(work)
            finally:
                if batch.result is None:
                    self._issued = [each for each in self._issued if each is not batch]
            return work

        process_group._start_coalescing = start_coalescing
        process_group._end_coalescing = end_coalescing

    def any_unfinished(self) -> bool:
        return not all(batch.is_over() for batch in self._issued)

    def unfinished(self, records: list[FlightRecord]) -> list[FlightRecord]:
        """Return an entry for each unfinished batch.

        The peers come from the recorder's `records`.
        """
        entries = []
        for batch in self._issued:
            members = [
                record
                for record in records
                if record.is_p2p
                and record.group == batch.group
                and batch.began_ns <= record.time_created_ns <= batch.issued_ns
            ]
            if members and not batch.is_over():  # The recorder itself tracks batched collectives.
                closing = FlightRecord(f"{batch.backend}:", members[0].process_group, 0)
                closing.time_created_ns, closing.timeout_ms = batch.issued_ns, members[0].timeout_ms
                entries.append(flight_recorder.batch_of(closing, members))
        return entries

    def _result_of(self, work: Any) -> Any:
        try:
            return None if work is None or work.is_completed() else work.get_future_result()
        except Exception as error:
            self._on_failure(error)
            return None


def _backend_of(group: Any, device: Any) -> str:
    try:
        return str(group._get_backend(device).name())
    except RuntimeError:  # A group that is implemented in Python has no back end.
        return ""
