"""Makes DistributedDataParallel sum its gradients in the same order in every attempt.

DDP runs a process's first step with one bucket and regroups afterwards. With three or more ranks
the grouping decides the order of additions, so the first step after a restart would differ in its
last bits. Here DDP regroups as it is built instead, last parameter first, which is the order in
which backward usually finishes them: buckets still overlap with the backward pass.
"""

import functools
import sys
from typing import Any


@functools.cache
def pin_buckets() -> None:
    ddp = sys.modules["torch.nn.parallel"].DistributedDataParallel
    build_parameters, construct = ddp._build_params_for_reducer, ddp.__init__

    @functools.wraps(build_parameters)
    def last_first(self: Any) -> Any:
        parameters, sparse = build_parameters(self)
        return (parameters[::-1], sparse[::-1]) if _regroups(self) else (parameters, sparse)

    @functools.wraps(construct)
    def construct_and_regroup(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        # There is no reducer when every parameter's all-reduce is delayed.
        if _regroups(self) and hasattr(self, "reducer"):
            self.reducer._push_all_rebuilt_params()
            self._has_rebuilt_buckets = self.reducer._rebuild_buckets()

    ddp._build_params_for_reducer, ddp.__init__ = last_first, construct_and_regroup


def _regroups(model: Any) -> bool:
    return bool(model.static_graph or not model.find_unused_parameters)
