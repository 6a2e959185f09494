"""torch's optimizer steps, compiles and collectives, the last from its flight recorder."""

import math
import sys
from typing import Any

import msgspec

from elaunch.findings import Collective
from elaunch.frameworks.interface import RankLink
from elaunch.frameworks.private_apis import attach
from elaunch.frameworks.torch import private_apis as apis
from elaunch.frameworks.torch.forwards import Forwards

# Defaults for a rank's environment.
VARIABLES = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}

_RECORDERS = ("_dump_fr_trace_json", "_dump_nccl_trace_json")  # gloo's and NCCL's
_SAME_SIZES = ("all_reduce", "broadcast", "reduce")
_SET_UP_COLLECTIVES = 10  # building a DDP model takes a few; more than this is a loop


class _Status(msgspec.Struct):
    last_enqueued_collective: int = 0
    last_completed_collective: int = 0


class _Record(msgspec.Struct):
    profiling_name: str
    process_group: tuple[str, str]  # its name, and its description
    collective_seq_id: int
    is_p2p: bool = False
    retired: bool = False
    state: str = ""
    input_sizes: list[list[int]] = []
    input_dtypes: list[str] = []
    time_created_ns: int = 0

    def likeness(self) -> tuple[Any, ...]:
        return self.profiling_name, self.process_group, self.input_sizes, self.input_dtypes


class _Trace(msgspec.Struct):
    pg_status: dict[str, _Status] = {}
    entries: list[_Record] = []


_DECODER = msgspec.json.Decoder(_Trace, strict=False)


class TorchSensor:
    def __init__(self, link: RankLink) -> None:
        self.forwards = Forwards(link.page)
        self._page = link.page
        self._torch: Any = None
        self._optimizer_steps = 0
        self._compiling = False

    def attach(self, torch: Any) -> None:
        self._torch = torch
        attach(apis.OPTIMIZER_STEPS, self._watch_optimizers)
        attach(apis.WORK_WAIT, self._watch_waits)

    def _watch_optimizers(self) -> None:
        page, is_compiling = self._page, self._torch.compiler.is_compiling

        def count_step(*_: Any) -> None:
            if not is_compiling():  # a compiled step counts as a compiled call
                page.count_optimizer_step()

        sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(count_step)

    def _watch_waits(self) -> None:
        page, work = self._page, self._torch._C._distributed_c10d.Work
        original = work.wait

        # Sends and receives are not in gloo's flight recorder. This frame shows them.
        def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
            finished = original(self, *args, **kwargs)
            page.beat()
            return finished

        work.wait = wait

    def look(self) -> bool:
        page = self._page
        before, self._optimizer_steps = self._optimizer_steps, page.counts().optimizer_steps
        if before == self._optimizer_steps:
            self.forwards.arm()
        self._look_at_compiler()
        groups = [group for trace in self._traces(False) for group in trace.pg_status.values()]
        if count := sum(max(0, group.last_enqueued_collective) for group in groups):
            page.set_collectives(count)
        if count > _SET_UP_COLLECTIVES:
            page.set_stepping()
        return any(g.last_enqueued_collective > max(0, g.last_completed_collective) for g in groups)

    def collectives(self) -> tuple[Collective | None, Collective | None]:
        records = [record for trace in self._traces(True) for record in trace.entries]
        records.sort(key=lambda record: record.time_created_ns)
        finished = [r for r in records if r.retired or r.state == "completed"]
        oldest = next((r for r in records if not r.retired and r.state != "completed"), None)
        waits_in = self._collective(oldest, finished) if oldest else None
        return waits_in, self._collective(records[-1], finished) if records else None

    def versions(self) -> dict[str, str]:
        return {"torch": str(self._torch.__version__), "CUDA": str(self._torch.version.cuda)}

    def settings(self) -> dict[str, str]:
        torch = self._torch
        return {
            "torch's default dtype": str(torch.get_default_dtype()),
            "torch's deterministic mode": str(torch.are_deterministic_algorithms_enabled()),
            "torch's matmul precision": self._matmul_precision(),
        }

    def _matmul_precision(self) -> str:
        try:
            return str(self._torch.get_float32_matmul_precision())
        except RuntimeError:  # it was set for each back end
            return "mixed"

    def _look_at_compiler(self) -> None:
        if lock := getattr(sys.modules.get("torch._dynamo.convert_frame"), "compile_lock", None):
            if free := lock.acquire(blocking=False):
                lock.release()
            if not free or self._compiling:
                self._page.set_compiling(not free)
            self._compiling = not free

    def _traces(self, with_records: bool) -> list[_Trace]:
        c10d = getattr(self._torch._C, "_distributed_c10d", None)
        if c10d is None or not self._torch.distributed.is_initialized():
            return []
        dumps = (getattr(c10d, name, None) for name in _RECORDERS)
        return [_DECODER.decode(dump(with_records, False)) for dump in dumps if dump]

    def _collective(self, record: _Record, finished: list[_Record]) -> Collective:
        backend, _, name = record.profiling_name.partition(":")
        inputs = list(zip(record.input_dtypes, record.input_sizes, strict=False))
        inputs = inputs if name in _SAME_SIZES else []
        return Collective(
            name=name,
            # Sends and receives have no place in their group's order.
            group="" if record.is_p2p else f"{backend}:{record.process_group[0]}",
            number=record.collective_seq_id,
            shapes=" ".join(f"{dtype}{shape}" for dtype, shape in inputs),
            size=" ".join(f"{dtype}*{math.prod(shape)}" for dtype, shape in inputs),
            members=self._members(record.process_group[0]),
            usual=any(earlier.likeness() == record.likeness() for earlier in finished),
        )

    def _members(self, name: str) -> tuple[int, ...] | None:
        dist = self._torch.distributed
        for group, its_name in list(dist.distributed_c10d._world.pg_names.items()):
            if its_name == name and group.size() < dist.get_world_size():
                return tuple(dist.get_process_group_ranks(group))
        return None
