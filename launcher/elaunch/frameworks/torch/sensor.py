"""Observes torch's optimizer steps, forward calls, compiles, CUDA graphs and collectives."""

import sys
from typing import Any

from elaunch.frameworks import unwinding
from elaunch.frameworks.interface import RankLink
from elaunch.frameworks.private_apis import attach
from elaunch.frameworks.torch import private_apis as apis
from elaunch.frameworks.torch.collectives import CollectiveTracker
from elaunch.frameworks.torch.cuda_graphs import CudaGraphs
from elaunch.frameworks.torch.forward_hooks import ForwardHooks
from elaunch.protocol.diagnostics import Collective
from elaunch.protocol.plan import TimeoutConfig

# Defaults for a rank's environment.
VARIABLES = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}


class TorchSensor:
    def __init__(self, link: RankLink, timeouts: TimeoutConfig) -> None:
        self.forwards = ForwardHooks(link.page)
        self._page = link.page
        self._graphs = CudaGraphs(link.page)
        self._collectives = CollectiveTracker(link, timeouts, self._graphs)
        self._torch: Any = None
        self._optimizer_steps = 0
        self._compiling = False

    def attach(self, torch: Any) -> None:
        self._torch = torch
        attach(apis.OPTIMIZER_STEPS, self._watch_optimizers)
        attach(apis.CUDA_GRAPHS, lambda: self._graphs.watch(torch.cuda.CUDAGraph))
        if torch.distributed.is_available():
            self._collectives.attach(torch)

    def _watch_optimizers(self) -> None:
        page, is_compiling = self._page, self._torch.compiler.is_compiling
        history = self._collectives.history

        def count_step(*_: Any) -> None:
            if not is_compiling():  # A compiled step is counted as a compiled call.
                page.count_optimizer_step()
                history.note_step()
                unwinding.note_step()

        sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(count_step)

    def poll(self) -> bool:
        page = self._page
        before, self._optimizer_steps = self._optimizer_steps, page.counts().optimizer_steps
        if before == self._optimizer_steps:
            self.forwards.arm()
        self._poll_compiler()
        return self._collectives.poll()

    def collectives(self) -> tuple[Collective | None, Collective | None]:
        return self._collectives.oldest_and_newest()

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
        except RuntimeError:  # The precision was set separately for each back end.
            return "mixed"

    def _poll_compiler(self) -> None:
        if lock := getattr(sys.modules.get("torch._dynamo.convert_frame"), "compile_lock", None):
            if free := lock.acquire(blocking=False):
                lock.release()
            if not free or self._compiling:
                self._page.set_compiling(not free)
            self._compiling = not free
