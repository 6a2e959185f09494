"""The loop behind `job.steps`: where it begins, what each commit sets off, and how it ends."""

import contextlib
import dis
import inspect
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from elaunch import frameworks
from elaunch.checkpoint.group import Group
from elaunch.protocol.errors import UsageError
from elaunch.protocol.events import Action, Stage, covers
from elaunch.protocol.intervals import passes
from elaunch.protocol.plan import RankContext
from elaunch.worker import rng
from elaunch.worker.checkpoints import Checkpointer
from elaunch.worker.coordination import Coordinator
from elaunch.worker.link import AgentLink
from elaunch.worker.metrics import MetricSampler
from elaunch.worker.replay import BatchReporter
from elaunch.worker.restoring import Resumption
from elaunch.worker.signals import PreemptionSignals


class Steps:
    """Not itself a generator: one that a progress bar kept hold of would never see the `break`."""

    def __init__(self, iterate: Callable[[], Iterator[int]], remaining: int | None) -> None:
        self._iterate = iterate
        self._remaining = remaining

    def __iter__(self) -> Iterator[int]:
        return self._iterate()

    def __len__(self) -> int:
        if self._remaining is None:
            raise TypeError("job.steps(None) has no length")
        return self._remaining


@dataclass(frozen=True, slots=True)
class _PendingCommit:
    step: int
    state: Any
    metrics: dict[str, Any]


class TrainingLoop:
    """A job has one, which it runs once, or once for each epoch."""

    def __init__(
        self,
        rank_context: RankContext,
        group: Group,
        link: AgentLink,
        orders: Coordinator,
        checkpoints: Checkpointer | None,
        batches: BatchReporter | None,
        meter: MetricSampler | None,
    ) -> None:
        self.step = 0  # finished steps
        self.total: int | None = None
        self.running: int | None = None  # the step that has been handed out
        self._run, self._retry_plan, self._leads, self._link = (
            rank_context.run,
            rank_context.retry_plan,
            group.leads,
            link,
        )
        self._orders, self._checkpoints, self._batches = orders, checkpoints, batches
        self._meter = meter
        self._first_step = 0
        self._looked_for_checkpoint = False
        self._resumption: Resumption | None = None  # until the first loop has used it
        self._last: _PendingCommit | None = None
        self._actions: frozenset[Action] = frozenset()  # due, and waiting for a commit
        self._stopped = False
        self._marked_finished = False
        self._termination = PreemptionSignals()

    def restore(self, state: Any) -> Any:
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
        if self.step in self._retry_plan.skip:  # that step's commit will be of this state
            self._last = _PendingCommit(self.step, resumption.state, {})
        return resumption.state

    def run(self, total: int | None) -> Iterator[int]:
        self._enter(total)
        with self._pausing_on_sigterm():
            while not self._is_over():
                if self.step in self._retry_plan.skip:
                    self._skip_step()
                    continue
                self.running = self.step
                if self._batches:
                    self._batches.begin(self.step)
                try:
                    yield self.step
                except GeneratorExit:
                    self._abandon()
                    raise
                if self.running == self.step:
                    self._finish_step()
                    if self._last is None and self._actions & {Action.FINISH, Action.PAUSE}:
                        self._act(save=True)  # a loop that never commits can still be stopped
                self._end_if_replayed()
            if self._last and self._last.step != self.step:
                self._warn(f"step {self.step - 1} had no job.commit, so the end was not stored")
            self._leave()

    def commit(self, state: Any, metrics: dict[str, Any]) -> None:
        if self._checkpoints and "loss" in metrics:
            self._checkpoints.finite_check.note_loss(self.step, metrics["loss"])
        previous = self._last.step if self._last else self._first_step
        self._last = _PendingCommit(self.step + 1, state, metrics)
        self._finish_step()
        retry_plan, every = self._retry_plan, self._run.checkpoint.every.steps
        save = passes(previous, self.step, every) or self.step == self.total
        save |= retry_plan.save_first and self.step == retry_plan.step
        if checkpoints := self._checkpoints:
            suspect = retry_plan.check and any(
                previous <= step < self.step for step in retry_plan.check
            )
            if (
                suspect
                or checkpoints.finite_check.infinities is None
                or Action.CHECK in self._actions
            ):
                checkpoints.check(self.step, state)
        if checkpoints and not (save or covers(self._actions, Action.SAVE)):
            wanted = passes(previous, self.step, self._orders.period)
            checkpoints.offer_snapshot(self.step, state, metrics, wanted)
        if save or self._actions:
            self._act(save)

    def _enter(self, total: int | None) -> None:
        if not self._looked_for_checkpoint and self._checkpoints and self._checkpoints.take_over():
            raise UsageError(
                "there is a checkpoint to resume from, but the script did not call job.restore "
                "before job.steps; add that, or start over with run.resume=never"
            )
        self._looked_for_checkpoint = True
        self.total = total
        if self._marked_finished and not self._is_over():
            self._warn(
                "a `break` finishes the run, so a failure before this next loop would have ended "
                "it; for epochs, use job.steps(the epoch's last step + 1)"
            )
        # With a loop for each epoch, those that ended before the restored step are not the one.
        if (resumed := self._resumption) and (total is None or total >= self.step):
            self._resumption = None
            self._resume(resumed, total)
        if self._marked_finished and self._checkpoints and not self._is_over():
            self._checkpoints.unmark_finished()
            self._marked_finished = False
        self._link.page.begin_loop()

    def _resume(self, resumed: Resumption, total: int | None) -> None:
        if resumed.streams:
            rng.restore(resumed.streams)
        if finish := resumed.finish:
            extended = finish.steps is not None and (total is None or total > finish.steps)
            self._stopped, self._marked_finished = not extended, True
        if self._is_over() and resumed.from_memory and self._checkpoints:
            self._checkpoints.store_restored(self.step, resumed.state)
        if self._is_over() and self._leads:
            self._link.log(f"the loop already finished at step {self.step}; more steps extend it")

    def _is_over(self) -> bool:
        return self._stopped or (self.total is not None and self.step >= self.total)

    def _abandon(self) -> None:
        if self._link.page.status().stage is Stage.PAUSED:
            return  # our own SystemExit is passing through
        if self._is_over():
            self._leave()
        elif _closed_by_break():
            try:
                last = self._last
                if last and (last.step != self.step or _was_donated(last.state)):
                    self._warn("the end was not stored: call job.commit just before the `break`")
                else:
                    self._store(finished=True)
            except Exception as error:
                # Python only prints an error raised here, and the run would pass for finished.
                self._link.report(error)
                raise
            self._leave()
        else:
            self._link.page.set_stage(Stage.LEFT_LOOP)

    def _leave(self) -> None:
        if self._run.replay is not None and self.step != self.total:
            # Not an exception: after a `break` that is only printed, and the script goes on.
            self._link.report(UsageError(f"run.replay: the loop ended early, at step {self.step}"))
            os._exit(2)
        if self._meter and (last := self._last) and last.metrics:
            self._meter.finish(last.step, self.total, last.metrics)
        self.running = None
        self._link.page.set_stage(Stage.AFTER_LOOP)

    def _skip_step(self) -> None:
        if self._last and self._last.step == self.step:
            self.commit(self._last.state, {})
        else:
            self._finish_step()

    def _end_if_replayed(self) -> None:
        if self._run.replay is not None and self.step > self._run.replay:
            if self._leads:
                self._link.log(f"step {self._run.replay} passed this time")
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
                self._checkpoints.forget_snapshots(last.state)
            stall = self._checkpoints.store(
                last.step, last.state, last.metrics, insist, fresh=not finished
            )
            self._orders.saved(stall)
            if finished:
                self._checkpoints.mark_finished(self.total)
                self._marked_finished = True

    @contextlib.contextmanager
    def _pausing_on_sigterm(self) -> Iterator[None]:
        if self._link.rank_context:
            self._termination.catch(self._run.signals)
        try:
            yield
        finally:
            self._termination.release()

    def _warn(self, text: str) -> None:
        if self._leads:
            self._link.log(text, warning=True)


def _closed_by_break() -> bool:
    """Called in a generator that is being closed: was its loop left by `break` or `return`?

    An exception closes it in just the same way, and is hidden from it. But only a deliberate exit
    drops the iterator with an instruction of its own; every other frame is in the midst of a call.
    """
    frame = inspect.currentframe()
    while frame:
        if dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("POP_TOP", "POP_ITER"):
            return True
        frame = frame.f_back
    return False


def _was_donated(state: Any) -> bool:
    return any(framework.was_donated(state) for framework in frameworks.imported())
