"""A rank's part in `elaunch drill`: it fires the fault, ends the run early, and notes the times.

This module is imported only where DRILL_VARIABLE is set.
"""

import atexit
import itertools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from elaunch import frameworks
from elaunch.checkpoint import step_folders
from elaunch.checkpoint.group import Group
from elaunch.checkpoint.storage import open_folder
from elaunch.drill import faults
from elaunch.drill.faults import DrillPlan, Fault, FaultFired, FirstStepDone, RankSummary
from elaunch.drill.unsaved_state import unsaved_variables
from elaunch.protocol.events import Action
from elaunch.protocol.plan import DRILL_VARIABLE, RankContext
from elaunch.system import processes
from elaunch.worker.coordination import AgentCoordinator
from elaunch.worker.job import Job
from elaunch.worker.link import AgentLink
from elaunch.worker.loop import Steps

_POLL = 0.02
_LONGEST_WARMING = 30.0
_SIGNAL_TRAVELS = 5.0  # at most, by way of the launcher to a script that has no loop to pause in


class _Injector:
    """What is the same with the worker API and without."""

    def __init__(self, link: AgentLink, uses_api: bool) -> None:
        assert link.rank_context
        rehearsal = msgspec.json.decode(os.environ[DRILL_VARIABLE], type=DrillPlan)
        self.last_step = rehearsal.last_step
        self.fault = rehearsal.fault if link.rank_context.attempt == 0 else None
        self.rank = int(os.environ["RANK"])
        self.step = 0
        self.unsaved: list[str] = []
        self._page, self._run, self._uses_api = link.page, link.rank_context.run, uses_api
        self._pid = os.getpid()
        self._mark: float | None = None
        self._longest = 0.0

    def finish_step(self, step: int) -> None:
        self.step = step
        if self.rank == 0:
            if self._mark is None:
                self._note(FirstStepDone(time.time()))
                atexit.register(self._sum_up)
            self._lap()

    def fire(self, fault: Fault, step: int) -> None:
        self._note(FaultFired(time.time(), step))
        match fault.kind:
            case "kill":
                os.kill(self._pid, signal.SIGKILL)
            case "freeze":
                os.kill(self._pid, signal.SIGSTOP)
            case "hang":
                threading.Event().wait()
            case "preempt":
                os.kill(self._run.launcher_pid, signal.SIGTERM)

    def _lap(self) -> None:
        attempt_times = self._page.attempt_times(0)
        now = time.monotonic() - (attempt_times.saving if attempt_times else 0.0)
        if self._mark is not None:
            self._longest = max(self._longest, now - self._mark)
        self._mark = now

    def _sum_up(self) -> None:
        if os.getpid() == self._pid:
            self._lap()  # timeouts.step also holds for what follows the loop
            self._note(RankSummary(self.step, self._uses_api, self._longest, self.unsaved))

    def _note(self, note: faults.Note) -> None:
        faults.append_note(Path(self._run.dir), note)


class DrilledJob(Job):
    """The script still sees its own total, so that its schedules are those of the real run."""

    def __init__(
        self, rank_context: RankContext, group: Group, device: Any, link: AgentLink
    ) -> None:
        super().__init__(rank_context, group, device, link)
        self._part = _Injector(link, uses_api=True)

    def steps(self, total: int | None) -> Steps:
        steps = super().steps(total)
        # A generator around it would hide a `break` from the loop.
        return Steps(
            lambda: itertools.chain(map(self._begin_step, steps), self._exit_if_cut_short()),
            None if total is None else len(steps),
        )

    def commit(self, state: Any, /, **metrics: Any) -> None:
        part = self._part
        if self.rank == 0 and not part.step:
            part.unsaved = unsaved_variables(sys._getframe(1), state)
        super().commit(state, **metrics)
        part.finish_step(self.step)

    def _begin_step(self, step: int) -> int:
        part = self._part
        if fault := part.fault:
            if step == fault.save_step and fault.kind != "preempt":
                self.save()
            # A loop that commits only now and then has nothing saved until it does.
            if step >= fault.step and part.step > fault.save_step:
                part.fault = None
                self._suffer(fault, step)
        if step + 1 >= part.last_step:
            self.stop()
        return step

    def _suffer(self, fault: Fault, step: int) -> None:
        if self.rank == fault.rank:
            if fault.kind != "preempt":
                self._settle_in(fault)
            self._part.fire(fault, step)
        if fault.kind == "preempt":
            # Or quick steps would reach the end while the signal is on its way.
            assert isinstance(self._orders, AgentCoordinator)
            self._orders.wait_for(Action.PAUSE)

    def _settle_in(self, fault: Fault) -> None:
        """Until the run is as ready as a real one, which is seldom hit in its first seconds."""
        root, page = open_folder(self._run.checkpoint.url), self._link.page

        def is_saved() -> bool:
            return max([page.snapshot_step, *step_folders.committed_steps(root)]) > fault.save_step

        def has_spare() -> bool:
            # Beside the ranks, the fork server has the template and the spares for children.
            return len(processes.children_of(os.getppid())) > self.world_size + 1

        with self.phase("drill"):
            _wait_until(is_saved, self._run.timeouts.checkpoint)
            _wait_until(has_spare, _LONGEST_WARMING if fault.warm else 0.0)

    def _exit_if_cut_short(self) -> Iterator[int]:
        if self.step >= self._part.last_step:
            raise SystemExit(0)  # what follows the loop might overwrite a real run's results
        yield from ()


job_class: type[Job] = DrilledJob


def attach(link: AgentLink) -> None:
    """Its steps are those of its optimizers, or in JAX its jitted calls, as the probe sees them."""
    page, part = link.page, _Injector(link, uses_api=False)
    count_optimizer_step, beat = page.count_optimizer_step, page.beat

    def finish_step() -> None:
        at = page.status()
        if at.uses_api or not at.stepping or threading.current_thread() != threading.main_thread():
            return
        part.finish_step(part.step + 1)
        if (fault := part.fault) and (fault.rank, fault.step) == (part.rank, part.step):
            part.fire(fault, part.step)
            if fault.kind == "preempt":
                time.sleep(_SIGNAL_TRAVELS)
        if part.step >= part.last_step:
            raise SystemExit(0)

    def on_optimizer_step() -> None:
        count_optimizer_step()
        finish_step()

    def on_beat() -> None:
        beat()
        if any(framework.calls_are_steps for framework in frameworks.imported()):
            finish_step()

    vars(page).update(count_optimizer_step=on_optimizer_step, beat=on_beat)


def _wait_until(condition: Callable[[], bool], most: float) -> None:
    deadline = time.monotonic() + most
    while not condition() and time.monotonic() < deadline:
        time.sleep(_POLL)
