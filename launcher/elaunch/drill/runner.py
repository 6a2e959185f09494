"""The course of a drill: an undisturbed run, then a run for each fault."""

import math
import random
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from elaunch.checkpoint import manifest, step_folders
from elaunch.checkpoint.errors import CheckpointError
from elaunch.checkpoint.storage import open_folder
from elaunch.drill import evaluation, faults, record, workspace
from elaunch.drill.comparison import StateDifference, compare
from elaunch.drill.faults import DrillPlan, Fault, FaultKind
from elaunch.drill.record import RunRecord
from elaunch.drill.results import DrillResults, Trial, UndisturbedRun, Verdict
from elaunch.forkserver.spawning import PROGRAM
from elaunch.launcher.request import Request
from elaunch.protocol import entries
from elaunch.protocol.errors import UsageError
from elaunch.protocol.text import count, format_duration

FEWEST_STEPS = 4  # one to save, one to hit, one that a preemption finishes, and one after that
_SHORTEST_TIMEOUT, _STEPS_IN_TIMEOUT = 5, 5
_TIME_TO_DETECT = 120.0  # beyond timeouts.step


class DrillDisplay(Protocol):
    def progress(self, run: str, step: int) -> None: ...
    def notice(self, text: str) -> None: ...
    def undisturbed(self, run: UndisturbedRun) -> None: ...
    def trial(self, trial: Trial) -> None: ...


@dataclass(frozen=True)
class DrillOptions:
    steps: int
    faults: list[FaultKind]
    seed: int


def choose_fault(
    kind: FaultKind, seed: int, ranks: int, undisturbed: UndisturbedRun, warm: bool
) -> Fault:
    """In the middle of the run: there is state to lose, and time for its loss to show."""
    chance, first = random.Random(f"{seed} {kind}"), undisturbed.first_step
    steps = undisturbed.last_step - first
    hit = chance.randint(max(1, steps * 2 // 5), min(steps - 2, steps * 3 // 4))
    return Fault(kind, chance.randrange(ranks), first + hit, first + (hit - 1) // 2, warm)


class Drill:
    def __init__(
        self,
        command: workspace.DrillCommand,
        request: Request,
        options: DrillOptions,
        display: DrillDisplay,
    ) -> None:
        self._command, self._request = command, request
        self._options, self._display = options, display
        self._last_step = _starting_step(request) + options.steps
        self._results = DrillResults(options.seed)
        self._folder = workspace.make_folder()

    def run(self) -> DrillResults:
        """The folder is kept, without its checkpoints, unless all has passed."""
        results, keep = self._results, False
        try:
            self._rehearse()
            keep = results.verdict != "passed"
        finally:
            for run_dir in self._folder.iterdir():
                workspace.remove_bulk(run_dir)
            if not keep:
                workspace.remove(self._folder)
        results.folder = str(self._folder) if keep else None
        return results

    def _rehearse(self) -> None:
        began, results = time.monotonic(), self._results
        reference = self._launch("undisturbed", None, "restart.max=0")
        if not (undisturbed := self._accept(reference, time.monotonic() - began)):
            return
        results.undisturbed = undisturbed
        self._display.undisturbed(undisturbed)
        ran = reference.last_note(faults.RankSummary)
        assert ran
        for_hang = self._hang_settings(ran.longest_step) if "hang" in self._options.faults else []
        request = self._request
        warm = request.restart.warm and request.target[0] != PROGRAM
        for kind in self._options.faults:
            fault = choose_fault(
                kind, self._options.seed, request.workers.per_node, undisturbed, warm
            )
            found = self._launch(kind, fault, *for_hang * (kind == "hang"))
            trial = evaluation.trial_of(fault, found, undisturbed)
            if trial.verdict == "passed":
                trial = self._compared(trial, reference, found)
            workspace.remove_bulk(found.run_dir)
            results.trials.append(trial)
            self._display.trial(trial)
        self._sum_up(ran)

    def _launch(self, name: str, fault: Fault | None, *further: str) -> RunRecord:
        run_dir, rehearsal = self._folder / name, DrillPlan(self._last_step, fault)
        words = self._command.words(run_dir, *further)

        def go_on() -> bool:
            self._display.progress(name, record.step_reached(run_dir))
            return fault is None or not self._goes_unnoticed(run_dir)

        if workspace.launch(words, run_dir, rehearsal, go_on) == 75 and name == "preempt":
            workspace.launch(words, run_dir, rehearsal, go_on)
        return record.read(run_dir)

    def _goes_unnoticed(self, run_dir: Path) -> bool:
        """A declared phase around the loop, say, would have the drill wait for hours."""
        fired = [
            note.time for note in faults.read_notes(run_dir) if isinstance(note, faults.FaultFired)
        ]
        is_late = fired and time.time() - fired[0] > self._request.timeouts.step + _TIME_TO_DETECT
        return bool(is_late) and not record.read(run_dir).timed(entries.Incident)

    def _accept(self, run: RunRecord, seconds: float) -> UndisturbedRun | None:
        """None, with the verdict, if this undisturbed run is nothing to compare others with."""
        ended, ran = run.ended, run.last_note(faults.RankSummary)
        incidents = [incident for _, incident in run.timed(entries.Incident)]
        if ended and ended.exit_code == 2:
            raise UsageError(incidents[-1].summary if incidents else ended.reason)
        if ended is None or ended.state != "finished":
            self._conclude("failed", "the job fails even undisturbed", run.last_words())
            return None
        first = next((resumed.step for _, resumed in run.timed(entries.Resumed)), 0)
        if ran is None:
            reason = "the job made no job.commit, optimizer step or jitted call to aim a fault at"
            self._conclude("unproven", reason)
        elif (steps := ran.step - first) < FEWEST_STEPS:
            reason = f"the job ran {count(steps, 'step')}, and a drill needs {FEWEST_STEPS}"
            self._conclude("unproven", reason)
        elif ran.uses_api and run.final_checkpoint() is None:
            reason = "the job did not store its last step, so there is no final state to compare"
            self._conclude("unproven", reason, run.last_words())
        else:
            return UndisturbedRun(first, ran.step, round(seconds, 3), ran.uses_api)
        return None

    def _hang_settings(self, longest_step: float) -> list[str]:
        timeouts = self._request.timeouts
        seconds = max(_SHORTEST_TIMEOUT, math.ceil(_STEPS_IN_TIMEOUT * longest_step))
        if "step" in timeouts.chosen:
            return []
        seconds = min(seconds, int(timeouts.step))
        self._display.notice(
            f"the hang gets timeouts.step={seconds}s, to be quick; a real run would wait "
            f"{format_duration(timeouts.step)}"
        )
        return [f"timeouts.step={seconds}s"]

    def _compared(self, trial: Trial, reference: RunRecord, found: RunRecord) -> Trial:
        results = self._results
        if not (difference := _difference(reference, found)):
            return evaluation.with_same_state(trial, reference.final_loss(), found.final_loss())
        trial = replace(trial, matched=False, difference=difference)
        workspace.remove_bulk(found.run_dir)
        if results.deterministic is None:
            again = self._launch("undisturbed-again", None, "restart.max=0")
            by_chance = _difference(reference, again)
            workspace.remove_bulk(again.run_dir)
            results.deterministic = by_chance is None
            results.advice += evaluation.advice_on_nondeterminism(by_chance) if by_chance else []
        if not results.deterministic:
            return replace(trial, verdict="unproven", reason=evaluation.NOT_DETERMINISTIC)
        reason = f"{difference.leaf} is the first leaf that differs: {difference.how}"
        return replace(trial, verdict="failed", reason=reason)

    def _sum_up(self, ran: faults.RankSummary) -> None:
        trials = self._results.trials
        failed = [trial for trial in trials if trial.verdict == "failed"]
        if any(trial.difference for trial in failed):
            reason = "a restart changes the result, although two undisturbed runs agree"
            self._conclude("failed", reason, evaluation.advice_on_state(ran.unsaved))
        elif failed:
            self._conclude("failed", f"{len(failed)} of {count(len(trials), 'fault')} went wrong")
        elif unproven := [trial for trial in trials if trial.verdict == "unproven"]:
            self._conclude("unproven", unproven[0].reason)

    def _conclude(self, verdict: Verdict, reason: str, advice: list[str] | None = None) -> None:
        self._results.verdict, self._results.reason = verdict, reason
        self._results.advice += advice or []


def _difference(reference: RunRecord, other: RunRecord) -> StateDifference | None:
    expected, found = reference.final_checkpoint(), other.final_checkpoint()
    assert expected
    if found is None:
        return StateDifference("the state", "the run's last step was not stored", 1)
    if found.name != expected.name:
        steps = step_folders.step_of(found), step_folders.step_of(expected)
        return StateDifference("the step", f"the run ended at {steps[0]} instead of {steps[1]}", 1)
    return compare(expected, found)


def _starting_step(request: Request) -> int:
    if not request.checkpoint.start_from:
        return 0
    source = open_folder(request.checkpoint.start_from)
    try:
        newest = step_folders.newest_manifest(source) or manifest.read(source)
    except CheckpointError as error:
        raise UsageError(f"checkpoint.start_from: {error}") from None
    return newest.step or 0
