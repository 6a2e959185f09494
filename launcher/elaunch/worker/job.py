"""`Job`: what a training loop sees of elaunch."""

import contextlib
import itertools
import math
import operator
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from elaunch.cadence import passes
from elaunch.checkpoint.group import Group
from elaunch.errors import UsageError
from elaunch.events import RESTORING, SAVING, Action, Bounded, Stage, covers
from elaunch.plan import Seat
from elaunch.text import format_duration, parse_duration
from elaunch.worker import sampler, streams
from elaunch.worker.batches import Batches
from elaunch.worker.checkpoints import Checkpoints
from elaunch.worker.link import Link
from elaunch.worker.loop import StaleTreeWatch, Steps, closed_by_break, was_donated
from elaunch.worker.metrics import Meter
from elaunch.worker.orders import AmongRanks, FromAgent, Orders
from elaunch.worker.restoring import Resumption
from elaunch.worker.termination import Termination, shield_loader_workers

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class _Commit:
    step: int
    state: Any
    metrics: dict[str, Any]


class Job:
    """One rank's handle on the run. `elaunch.init` makes it."""

    def __init__(self, seat: Seat, group: Group, device: Any, link: Link) -> None:
        self.rank = group.rank
        self.world_size = group.size
        self.local_rank = int(os.environ.get("LOCAL_RANK", "0"))
        self.device = device
        self.step = 0  # finished steps
        self.run_id = seat.run.id
        self.run_dir = Path(seat.run.dir)

        self._run, self._focus, self._link = seat.run, seat.focus, link
        self._batches = None if seat.focus.step is None else Batches(link, seat.focus.step)
        self._checkpoints = Checkpoints(seat, group, link) if seat.run.checkpoints.url else None
        self._orders: Orders = (
            FromAgent(link.page, link.channel, seat.period)
            if link.channel
            else AmongRanks(group, timed=self._checkpoints is not None)
        )
        self._meter = Meter(link) if group.leads else None
        self._stale_tree: StaleTreeWatch | None = StaleTreeWatch() if group.leads else None

        self._least_batch = math.inf  # as the supervisor has been told
        self._first_step = 0
        self._looked_for_checkpoint = False
        self._resumption: Resumption | None = None  # until the first loop has used it
        self._total: int | None = None  # of the loop
        self._running: int | None = None  # the step that the loop has handed out
        self._last: _Commit | None = None
        self._commits = 0
        self._actions: frozenset[Action] = frozenset()  # due, and waiting for a commit
        self._stopped = False
        self._marked_finished = False
        self._termination = Termination()
        if link.seat:
            shield_loader_workers(seat.run.signals)

    def restore(self, state: T) -> T:
        """Load the newest good checkpoint into `state` and return it; with none, return it as is.

        Tensors and objects are filled in place. JAX arrays and plain values cannot be, so use the
        returned tree.
        """
        if self._looked_for_checkpoint:
            raise UsageError("call job.restore once, with all of the state, before job.steps")
        self._looked_for_checkpoint = True
        resumption = self._checkpoints.restore(state) if self._checkpoints else None
        if resumption is None:
            return state
        # Only a tree that may yet have to be stored: this keeps its JAX arrays alive.
        self._resumption = resumption if resumption.from_memory else replace(resumption, state=None)
        self._first_step = self.step = resumption.step
        self._link.page.set_step(self.step)
        if self.step in self._focus.skip:  # that step's commit will be of this state
            self._last = _Commit(self.step, resumption.state, {})
        restored: T = resumption.state
        return restored

    def steps(self, total: int | None) -> Steps:
        """The steps from the restored one up to `total`, or with None until `stop`."""
        if total is not None and (not hasattr(total, "__index__") or total < 0):
            raise UsageError(f"job.steps takes a whole number of steps or None, not {total!r}")
        total = None if total is None else operator.index(total)
        return Steps(
            lambda: self._loop(total), None if total is None else max(0, total - self.step)
        )

    def commit(self, state: Any, /, **metrics: Any) -> None:
        """Say that the step is done and `state` is whole. Saves and planned stops happen here."""
        if self._running != self.step:
            raise UsageError("call job.commit once per step, last thing in the job.steps loop")
        if self._checkpoints and "loss" in metrics:
            self._checkpoints.health.note_loss(self.step, metrics["loss"])
        if self._meter:
            self._meter.offer(self.step + 1, self._total, metrics)
        if self._stale_tree and self._stale_tree.unchanged(state, self._commits):
            self._stale_tree = None
            self._warn("job.commit got the same JAX arrays twice; pass it the step's new state")
        self._commits += 1
        self._commit(state, metrics)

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
        if seconds > longest and self._link.seat:
            raise UsageError(
                f"phase {name!r} may take {format_duration(seconds)}, but ranks that wait for it "
                f"would time out after {format_duration(longest)}; raise timeouts.collective"
            )
        # Its own two names tell elaunch that all ranks take part, which a script's need not.
        return self._link.phase(
            f"{name} (script)" if name in (SAVING, RESTORING) else name, seconds
        )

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
        if self._batches and step == self._running:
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
                Bounded(1, rows, f"a global batch of {rows} has a row for no more ranks")
            )
        return self.rank, self.world_size

    def _steps_ahead(self) -> Iterator[int]:
        return itertools.filterfalse(self._focus.skip.__contains__, itertools.count(self.step))

    def _loop(self, total: int | None) -> Iterator[int]:
        self._enter_loop(total)
        with self._pausing_on_sigterm():
            while not self._is_over():
                if self.step in self._focus.skip:
                    self._skip_step()
                    continue
                self._running = self.step
                if self._batches:
                    self._batches.begin(self.step)
                try:
                    yield self.step
                except GeneratorExit:
                    self._abandon_loop()
                    raise
                if self._running == self.step:
                    self._finish_step()
                    if self._last is None and self._actions & {Action.FINISH, Action.PAUSE}:
                        self._act(save=True)  # a loop that never commits can still be stopped
                self._end_if_replayed()
            if self._last and self._last.step != self.step:
                self._warn(f"step {self.step - 1} had no job.commit, so the end was not stored")
            self._leave_loop()

    def _enter_loop(self, total: int | None) -> None:
        if not self._looked_for_checkpoint and self._checkpoints and self._checkpoints.take_over():
            raise UsageError(
                "there is a checkpoint to resume from, but the script did not call job.restore "
                "before job.steps; add that, or start over with run.resume=never"
            )
        self._looked_for_checkpoint = True
        self._total = total
        if self._marked_finished and not self._is_over():
            self._warn(
                "a `break` finishes the run, so a failure before this next loop would have ended "
                "it; for epochs, use job.steps(the epoch's last step + 1)"
            )
        # With a loop for each epoch, those that ended before the restored step are not the one.
        if (resumed := self._resumption) and (total is None or total >= self.step):
            self._resumption = None
            if resumed.streams:
                streams.put_back(resumed.streams)
            if finish := resumed.finish:
                extended = finish.steps is not None and (total is None or total > finish.steps)
                self._stopped, self._marked_finished = not extended, True
            if self._is_over() and resumed.from_memory and self._checkpoints:
                self._checkpoints.store_restored(self.step, resumed.state)
            if self._is_over() and self.rank == 0:
                self._link.say(
                    f"the loop already finished at step {self.step}; more steps extend it"
                )
        if self._marked_finished and self._checkpoints and not self._is_over():
            self._checkpoints.unmark_finished()
            self._marked_finished = False
        self._link.page.begin_loop()

    def _is_over(self) -> bool:
        return self._stopped or (self._total is not None and self.step >= self._total)

    def _abandon_loop(self) -> None:
        if self._link.page.position().stage is Stage.PAUSED:
            return  # our own SystemExit is passing through
        if self._is_over():
            self._leave_loop()
        elif closed_by_break():
            try:
                last = self._last
                if last and (last.step != self.step or was_donated(last.state)):
                    self._warn("the end was not stored: call job.commit just before the `break`")
                else:
                    self._store(finished=True)
            except Exception as error:
                # Python only prints an error raised here, and the run would pass for finished.
                self._link.report(error)
                raise
            self._leave_loop()
        else:
            self._link.page.set_stage(Stage.LEFT_LOOP)

    def _leave_loop(self) -> None:
        if self._run.replay is not None and self.step != self._total:
            # Not an exception: after a `break` that is only printed, and the script goes on.
            self._link.report(UsageError(f"run.replay: the loop ended early, at step {self.step}"))
            os._exit(2)
        self._running = None
        self._link.page.set_stage(Stage.AFTER_LOOP)

    def _skip_step(self) -> None:
        if self._last and self._last.step == self.step:
            self._commit(self._last.state, {})
        else:
            self._finish_step()

    def _commit(self, state: Any, metrics: dict[str, Any]) -> None:
        previous = self._last.step if self._last else self._first_step
        self._last = _Commit(self.step + 1, state, metrics)
        self._finish_step()
        focus, every = self._focus, self._run.checkpoints.every_steps
        save = passes(previous, self.step, every) or self.step == self._total
        save |= focus.save_first and self.step == focus.step
        if checkpoints := self._checkpoints:
            suspect = focus.check and any(previous <= step < self.step for step in focus.check)
            if suspect or checkpoints.health.infinities is None or Action.CHECK in self._actions:
                checkpoints.check(self.step, state)
        if checkpoints and not (save or covers(self._actions, Action.SAVE)):
            wanted = passes(previous, self.step, self._orders.period)
            checkpoints.offer(self.step, state, metrics, wanted)
        if save or self._actions:
            self._act(save)

    def _end_if_replayed(self) -> None:
        if self._run.replay is not None and self.step > self._run.replay:
            if self.rank == 0:
                self._link.say(f"step {self._run.replay} passed this time")
            self._pause()  # what follows the loop might overwrite the real run's results

    def _finish_step(self) -> None:
        if self._termination.take():
            self._orders.ask(Action.PAUSE, self.step)
        self.step += 1
        self._link.page.finish_step(self.step)
        self._actions |= self._orders.due(self.step)

    def _act(self, save: bool) -> None:
        actions, self._actions = self._actions, frozenset()
        self._stopped = Action.FINISH in actions
        if save or covers(actions, Action.SAVE):
            self._store(finished=self._stopped, insist=self._is_over() or Action.PAUSE in actions)
        if Action.PAUSE in actions:
            self._pause()

    def _pause(self) -> NoReturn:
        self._link.page.set_stage(Stage.PAUSED)
        raise SystemExit(0)

    def _store(self, finished: bool, insist: bool = True) -> None:
        if self._checkpoints and (last := self._last) and self._run.replay is None:
            if finished:
                self._checkpoints.forget_snapshots()
            stall = self._checkpoints.store(
                last.step, last.state, last.metrics, insist, fresh=not finished
            )
            self._orders.saved(stall)
            if finished:
                self._checkpoints.mark_finished(self._total)
                self._marked_finished = True

    @contextlib.contextmanager
    def _pausing_on_sigterm(self) -> Iterator[None]:
        if self._link.seat:
            self._termination.catch(self._run.signals)
        try:
            yield
        finally:
            self._termination.release()

    def _warn(self, text: str) -> None:
        if self.rank == 0:
            self._link.say(text, warning=True)
