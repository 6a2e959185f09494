"""DeepSpeed engines in a job's state. A launch trains several, as the import is slow."""

import importlib.util

import pytest
from safetensors.torch import load_file

from elaunch.journal import jsonl
from elaunch.protocol import entries
from harness import elaunch, notes, run_ranks, workload

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("deepspeed") is None, reason="DeepSpeed is not installed"
)


def start(launcher, ranks, cases, *settings, **env):
    words = (f"workers.per_node={ranks}", *settings, workload("deepspeed_job"), cases)
    return launcher.start(*words, **env)


def recorded(run, kind):
    folder = run.folder / "run"
    lines = [line for n in jsonl.segments(folder) for line in jsonl.read_events(folder, n)]
    return [line.entry for line in lines if isinstance(line.entry, kind)]


def last(run, what, rank=0):
    return [note["engines"] for note in notes(run.folder, what) if note["rank"] == rank][-1]


def killed_while_accumulating(launcher, ranks, cases, **env):
    """Rank 1 is killed once the snapshot of step 7 is known to be good."""
    settings = ("checkpoint.every=7", "restart.max=1")
    run = start(launcher, ranks, cases, *settings, RANK_FAULTS="wait 1 7, kill 1 8", **env)
    run.until(lambda: recorded(run, entries.CheckpointStored))
    (run.folder / "notes/go").touch()
    run.finish()
    (resumed,) = recorded(run, entries.Resumed)
    assert resumed.source == "memory"
    assert resumed.step in (7, 8)
    assert "could not be resumed" not in run.output
    return run


def require_undisturbed(run, ranks):
    for rank in range(ranks):
        assert last(run, "end", rank) == last(run, "undisturbed", rank)


def test_an_engine_resumes_exactly_and_exports_its_weights(launcher):
    run = killed_while_accumulating(launcher, 2, "few", STEPS=12, COMPARE=1)
    require_undisturbed(run, 2)

    words = ("export", "run", "model.safetensors", "--subtree", "3 bf16 init config/model")
    assert elaunch("checkpoint", *words, cwd=run.folder).returncode == 0
    exported = load_file(run.folder / "model.safetensors")
    layers = ("first", "second", "tied", "frozen", "convolution", "last")
    assert exported.keys() == {"mean", *(f"{x}.{y}" for x in layers for y in ("weight", "bias"))}
    assert exported["convolution.weight"].shape == (5, 1, 3)


@pytest.mark.drill
def test_every_stage_resumes_from_memory_from_storage_and_on_other_ranks_and_stages(launcher):
    killed_while_accumulating(launcher, 3, "many", STEPS=11)
    run = start(launcher, 3, "many", STEPS=16, SEED=5, COMPARE=1).finish()
    assert recorded(run, entries.Resumed)[-1].step == 11
    require_undisturbed(run, 3)
    before = last(run, "end")
    assert {each["skipped_steps"] for case, each in before.items() if "fp16" in case} == {1}

    changes = {"STEPS": 19, "SEED": 6, "NEXT_STAGE": 1, "RATE": 0.02}
    run = start(launcher, 2, "many", "run.resume=always", **changes).finish()
    assert "the gradients that it had accumulated are dropped" in run.output
    for case, after in last(run, "start", rank=1).items():
        rates, stored_rates = after.pop("rates"), before[case].pop("rates")
        if "config" not in case:  # There the scheduler's own settings decide the rate.
            assert rates == [2 * rate for rate in stored_rates], case
        assert after == before[case], case


@pytest.mark.slow
def test_loads_outside_a_job_and_refusals(tmp_path):
    run_ranks(tmp_path, 2, workload("deepspeed_loads"))


@pytest.mark.drill
@pytest.mark.parametrize(("cases", "steps"), [("rare", 8), ("compiled", 152)])
def test_other_settings_and_optimizers_resume_exactly(launcher, cases, steps):
    start(launcher, 2, cases, STEPS=steps).finish()
    run = start(launcher, 2, cases, STEPS=steps + 10, SEED=5, COMPARE=1).finish()
    require_undisturbed(run, 2)
