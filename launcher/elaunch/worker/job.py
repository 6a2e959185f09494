"""`Job`: what a training loop sees of elaunch."""

import contextlib
import itertools
import math
import operator
import os
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from elaunch import frameworks
from elaunch.checkpoint.group import Group
from elaunch.protocol.errors import UsageError
from elaunch.protocol.events import RESTORING, SAVING, Action, WorldSizeBounds
from elaunch.protocol.plan import RankContext
from elaunch.protocol.text import format_duration, parse_duration
from elaunch.worker import sampler
from elaunch.worker.checkpoints import Checkpointer
from elaunch.worker.coordination import AgentCoordinator, Coordinator, KVStoreCoordinator
from elaunch.worker.link import AgentLink
from elaunch.worker.loop import Steps, TrainingLoop
from elaunch.worker.metrics import MetricSampler
from elaunch.worker.replay import BatchReporter
from elaunch.worker.signals import shield_loader_workers

T = TypeVar("T")


class Job:
    """One rank's handle on the run. `elaunch.init` makes it."""

    def __init__(
        self, rank_context: RankContext, group: Group, device: Any, link: AgentLink
    ) -> None:
        self.rank = group.rank
        self.world_size = group.size
        self.local_rank = int(os.environ.get("LOCAL_RANK", "0"))
        self.device = device
        self.run_id = rank_context.run.id
        self.run_dir = Path(rank_context.run.dir)

        self._run, self._skip, self._link = rank_context.run, rank_context.retry_plan.skip, link
        self._batches = (
            None
            if rank_context.retry_plan.step is None
            else BatchReporter(link, rank_context.retry_plan.step)
        )
        checkpoints = (
            Checkpointer(rank_context, group, link) if rank_context.run.checkpoint.url else None
        )
        self._orders: Coordinator = (
            AgentCoordinator(link.page, link.channel, rank_context.period)
            if link.channel
            else KVStoreCoordinator(group, timed=checkpoints is not None)
        )
        self._meter = MetricSampler(link) if group.leads else None
        self._loop = TrainingLoop(
            rank_context, group, link, self._orders, checkpoints, self._batches, self._meter
        )
        self._stale_tree: _StaleTreeDetector | None = _StaleTreeDetector() if group.leads else None

        self._commits = 0
        self._least_batch = math.inf  # as the supervisor has been told
        if link.rank_context:
            shield_loader_workers(rank_context.run.signals)

    @property
    def step(self) -> int:
        """How many steps are finished."""
        return self._loop.step

    def restore(self, state: T) -> T:
        """Load the newest good checkpoint into `state` and return it; with none, return it as is.

        Tensors and objects are filled in place. JAX arrays and plain values cannot be, so use the
        returned tree.
        """
        restored: T = self._loop.restore(state)
        return restored

    def steps(self, total: int | None) -> Steps:
        """The steps from the restored one up to `total`, or with None until `stop`."""
        if total is not None and (not hasattr(total, "__index__") or total < 0):
            raise UsageError(f"job.steps takes a whole number of steps or None, not {total!r}")
        total = None if total is None else operator.index(total)
        remaining = None if total is None else max(0, total - self.step)
        return Steps(lambda: self._loop.run(total), remaining)

    def commit(self, state: Any, /, **metrics: Any) -> None:
        """Say that the step is done and `state` is whole. Saves and planned stops happen here."""
        if self._loop.running != self.step:
            raise UsageError("call job.commit once per step, last thing in the job.steps loop")
        if self._meter:
            self._meter.offer(self.step + 1, self._loop.total, metrics)
        if self._stale_tree and self._stale_tree.unchanged(state, self._commits):
            self._stale_tree = None
            text = "job.commit got the same JAX arrays twice; pass it the step's new state"
            self._link.log(text, warning=True)
        self._commits += 1
        self._loop.commit(state, metrics)

    def save(self) -> None:
        """From any rank: store a checkpoint at the next step that all ranks can agree on."""
        self._orders.ask(Action.SAVE, self.step)

    def stop(self) -> None:
        """From any rank: finish the run at the next step that all ranks can agree on."""
        self._orders.ask(Action.FINISH, self.step)

    def phase(
        self, name: str, timeout: float | str | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """Declare long work, such as an evaluation. Its deadline covers the waiting ranks too."""
        longest = self._run.timeouts.collective
        try:
            seconds = longest if timeout is None else parse_duration(timeout)
        except (ValueError, TypeError) as error:
            raise UsageError(f"the timeout of phase {name!r}: {error}") from None
        if seconds > longest and self._link.rank_context:
            raise UsageError(
                f"phase {name!r} may take {format_duration(seconds)}, but ranks that wait for it "
                f"would time out after {format_duration(longest)}; raise timeouts.collective"
            )
        # Its own two names tell elaunch that all ranks take part, which a script's need not.
        shown = f"{name} (script)" if name in (SAVING, RESTORING) else name
        return self._link.phase(shown, seconds)

    def indices(
        self,
        step: int,
        size: int,
        global_batch: int,
        *,
        seed: int = 0,
        shuffle: bool = True,
        shard: sampler.Shard | None = None,
    ) -> sampler.Rows:
        """This rank's rows of the step's global batch, out of `size` rows.

        `shard=(which, of how many)` replaces (rank, world size), for ranks that share their data.
        """
        arguments = (size, global_batch, seed, shuffle, shard or self._shard_of(global_batch))
        rows = sampler.indices(step, *arguments)
        if self._batches and step == self._loop.running:
            self._batches.add(size, lambda step: sampler.indices(step, *arguments))
        return rows

    def sampler(
        self,
        size: int,
        global_batch: int,
        *,
        lengths: Sequence[float] | None = None,
        seed: int = 0,
        shuffle: bool = True,
        shard: sampler.Shard | None = None,
    ) -> sampler.Sampler:
        """`indices` as a DataLoader's `batch_sampler`. With `lengths` it buckets by length."""
        shard = shard or self._shard_of(global_batch)
        made = sampler.Sampler(self._steps_ahead, size, global_batch, lengths, seed, shuffle, shard)
        if self._batches:
            self._batches.add(size, made.batch)
        return made

    def shard(self, size: int) -> range:
        """This rank's part of a set of `size` rows. No row is repeated, so a part may be empty."""
        return sampler.split(size, (self.rank, self.world_size))

    def _shard_of(self, global_batch: int) -> tuple[int, int]:
        if self.rank == 0 and 0 < operator.index(global_batch) < self._least_batch:
            self._least_batch = rows = operator.index(global_batch)
            self._link.send(
                WorldSizeBounds(1, rows, f"a global batch of {rows} has a row for no more ranks")
            )
        return self.rank, self.world_size

    def _steps_ahead(self) -> Iterator[int]:
        return (step for step in itertools.count(self.step) if step not in self._skip)


class _StaleTreeDetector:
    """Spots a loop that commits the JAX tree it began with, and so would never save its work."""

    def __init__(self) -> None:
        self._last: tuple[int, list[weakref.ref[Any]]] | None = None

    def unchanged(self, state: Any, commit: int) -> bool:
        """Walking a large tree takes time, so this looks at two commits in a thousand."""
        if commit % 1000 > 1:
            return False
        arrays = [a for each in frameworks.imported() for a in each.immutable_arrays(state)]
        last, self._last = self._last, (commit, [weakref.ref(array) for array in arrays])
        if not arrays or last is None or (last[0], len(last[1])) != (commit - 1, len(arrays)):
            return False
        return all(ref() is array for ref, array in zip(last[1], arrays, strict=True))
