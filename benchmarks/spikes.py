"""Each recipe with restart.on_spike=rollback: undisturbed, and with its weights damaged once.

It exits 1 if an undisturbed run goes back, or a damaged one does not end with the same loss.
Without --text and --speech, the recipes generate their data.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from launches import ELAUNCH
from sizes import sized

from elaunch.journal import status
from elaunch.worker.rank_plugin import PLUGIN_VARIABLE
from elaunch.worker.spike_detector import SpikeDetector

RECIPES = ("albert", "fsdp", "librispeech", "criteo")
STEPS, RANKS = sized((400, 2), tiny=(70, 1))
DAMAGED_STEP = STEPS * 3 // 4


def train(folder: Path, words: list[str], damaged_step: int | None) -> status.Status:
    folder.mkdir()
    path = os.pathsep.join([str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH", "")])
    variables = {PLUGIN_VARIABLE: "spike_injector", "DAMAGED_STEP": str(damaged_step)}
    settings = ["run.dir=run", "restart.on_spike=rollback", f"workers.per_node={RANKS}"]
    done = subprocess.run(
        [*ELAUNCH, *words, *settings, f"recipe.steps={STEPS}"],
        cwd=folder,
        env=os.environ | variables | {"PYTHONPATH": path.rstrip(os.pathsep)},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise SystemExit(done.stderr[-4000:])
    return status.read(folder / "run")


def losses(folder: Path, rank: int) -> list[tuple[int, float]]:
    lines = map(str.split, (folder / f"losses-{rank}").read_text().splitlines())
    return [(int(step), float(loss)) for step, loss in lines]


def raised_steps(curve: list[tuple[int, float]]) -> int:
    detector, raised = SpikeDetector("loss"), 0
    for step, loss in curve:
        detector.add(step, loss)
        raised += bool(detector.raised)
    return raised


def measure(recipe: str, data: Path | None) -> bool:
    with tempfile.TemporaryDirectory() as name:
        calm, damaged = Path(name, "calm"), Path(name, "damaged")
        words = [f"+recipe={recipe}", f"recipe.cache={name}/cache"]
        words += [f"recipe.data={data.resolve()}"] if data else []
        false_alarms = len(train(calm, words, None).rewinds)
        spikes = [incident.step for _, incident in train(damaged, words, DAMAGED_STEP).incidents]
        curves = [losses(calm, rank) for rank in range(RANKS)]
        is_same = all(dict(losses(damaged, rank)) == dict(curves[rank]) for rank in range(RANKS))
        peak = max(loss for step, loss in losses(damaged, 0) if step > DAMAGED_STEP)
    first, usual, last = (curves[0][step][1] for step in (0, DAMAGED_STEP, -1))
    print(
        f"| {recipe} | {first:.3g} to {last:.3g} | {sum(map(raised_steps, curves))} of "
        f"{STEPS * RANKS} | {false_alarms} | {usual:.3g} to {peak:.3g} | "
        f"{', '.join(map(str, spikes)) or 'missed'} | {'same' if is_same else 'differ'} |",
        flush=True,
    )
    return not false_alarms and len(spikes) == 1 and is_same


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", help=f"some of {', '.join(RECIPES)}")
    parser.add_argument("--text", type=Path, help="recipe.data for albert and fsdp")
    parser.add_argument("--speech", type=Path, help="recipe.data for librispeech")
    given = parser.parse_args()
    data = {"albert": given.text, "fsdp": given.text, "librispeech": given.speech}
    print("| recipe | loss | raised values | rollbacks | spike | found at | losses after |")
    print("|" + " --- |" * 7)
    passed = [measure(recipe, data.get(recipe)) for recipe in given.recipes or RECIPES]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
