"""`elaunch drill` on real jobs: what it passes, what it catches, and what it leaves behind."""

import json
import signal

import pytest

from harness import ELAUNCH, ROOT, elaunch, wait_for, workload

JOB = workload("momentum_job")
EXAMPLE = ROOT / "examples/train.py"
REGULAR = ("--nproc-per-node=2", "--steps=20")


def drill(launcher, *words, code, **env):
    """The results, and what was printed for people."""
    running = launcher.run([ELAUNCH, "drill", "--json", *words], **env)
    running.process.wait()
    assert running.process.returncode == code, running.output
    printed, brace, rest = running.output.partition("\n{")
    return json.loads(brace + rest), printed


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_a_correct_job_passes_and_a_real_run_is_left_alone(launcher):
    real = launcher.folder / "real"
    (real / "checkpoints/step-00000005").mkdir(parents=True)
    (real / "checkpoints/step-00000005/manifest.json").write_text("the real run's")
    before = files_in(real)
    words = ("run.dir=real", "run.resume=never", "--log-dir=real", "--faults=kill", JOB)
    results, printed = drill(launcher, *words, code=0, ELAUNCH_CHECKPOINT_URL=real / "checkpoints")

    (trial,) = results["trials"]
    assert (trial["fired"], trial["matched"], trial["resumed_from"]) == (True, True, "memory")
    assert "SIGKILL" in trial["blamed"]["summary"]
    assert 0 < trial["resumed_step"] == trial["step"] - trial["steps_lost"]
    notes = (launcher.folder / "notes/notes.jsonl").read_text().splitlines()
    assert [json.loads(note)["step"] for note in notes] == [0, 0, trial["resumed_step"]]
    assert results["undisturbed"]["last_step"] == 100
    assert f"✓ kill     rank 0, step {trial['step']}" in printed
    assert files_in(real) == before
    assert not any((launcher.folder / name).exists() for name in ("runs", "result"))


@pytest.mark.slow
def test_a_forgotten_generator_is_caught_and_named(launcher):
    results, printed = drill(launcher, "--faults=preempt", JOB, "noise", code=1)
    (trial,) = results["trials"]
    assert (results["verdict"], results["deterministic"]) == ("failed", True)
    assert (trial["resumed_from"], trial["resumed_step"]) == ("storage", trial["step"] + 1)
    assert (trial["difference"]["leaf"], trial["difference"]["leaves"]) == ("weights", 2)
    assert "weights is the first leaf that differs: 8 of 8 values differ, by up to" in printed
    assert "does not save noise (Generator)" in printed
    kept = launcher.folder / results["folder"]
    assert "SIGTERM" in elaunch("why", kept / "preempt", cwd=launcher.folder).stdout
    assert list(kept.rglob("*.safetensors")) == []


@pytest.mark.slow
def test_ctrl_c_leaves_nothing_behind(launcher):
    running = launcher.run([ELAUNCH, "drill", "--steps=1000000000", JOB])
    running.until(lambda: running.notes("start"))
    assert running.look_around()
    running.process.send_signal(signal.SIGINT)
    running.finish(130)
    assert running.alive() == []
    assert not (launcher.folder / "runs").exists()


@pytest.mark.drill
def test_a_killed_drill_ends_its_run(launcher):
    running = launcher.run([ELAUNCH, "drill", "--steps=1000000000", JOB])
    running.until(lambda: running.notes("start"))
    assert running.look_around()
    running.process.kill()
    wait_for(lambda: not running.alive())


@pytest.mark.drill
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    "job",
    [[EXAMPLE], ["+recipe=librispeech", "recipe.framework=jax"], [JOB]],
    ids=["torch", "jax", "quick"],
)
def test_every_fault_is_survived(launcher, job):
    results, printed = drill(launcher, *REGULAR, *job, code=0)
    assert [(t["blamed"]["kind"], t["resumed_from"], t["matched"]) for t in results["trials"]] == [
        ("crash", "memory", True),
        ("hang", "memory", True),
        ("hang", "memory", True),
        ("preempted", "storage", True),
    ], printed


@pytest.mark.drill
@pytest.mark.parametrize("forgotten", ["optimizer", "scheduler", "noise"])
def test_what_the_example_forgets_is_caught(launcher, forgotten):
    results, _ = drill(launcher, "--faults=kill", EXAMPLE, "--forget", forgotten, code=1)
    assert results["trials"][0]["difference"]["leaf"] == "model/0.weight"
    assert f"does not save {forgotten} (" in results["advice"][0]


@pytest.mark.drill
def test_a_state_that_leaves_out_all_that_is_trained_does_not_pass(launcher):
    results, _ = drill(launcher, "--faults=kill", JOB, "weights+momentum", code=1)
    assert (results["verdict"], results["trials"][0]["matched"]) == ("unproven", True)
    assert "the state matches, but the last loss is" in results["reason"]


@pytest.mark.drill
def test_nondeterminism_is_not_mistaken_for_forgotten_state(launcher):
    results, printed = drill(launcher, "--faults=kill", JOB, "unseeded", code=1)
    assert (results["verdict"], results["deterministic"]) == ("unproven", False)
    assert "two undisturbed runs differ too" in printed
    assert "likely cause" not in printed


@pytest.mark.drill
def test_a_job_that_fails_undisturbed_gets_no_faults(launcher):
    results, printed = drill(launcher, JOB, "raises", code=1)
    assert (results["reason"], results["trials"]) == ("the job fails even undisturbed", [])
    assert "a poisoned batch" in printed


@pytest.mark.drill
def test_a_loop_that_commits_rarely_starts_from_a_read_only_checkpoint(launcher):
    start = launcher.folder / "start"
    start.mkdir()
    counter = (workload("counter_job"), "1000")
    launcher.start("checkpoint.url=start", counter[0], "10").finish()
    before = files_in(start)
    words = ("checkpoint.start_from=start", "snapshot.memory=0", "--steps=30", "--faults=kill")
    results, _ = drill(launcher, *words, *counter, code=0, COMMIT_EVERY=7)
    (trial,) = results["trials"]
    assert (results["undisturbed"]["first_step"], results["undisturbed"]["last_step"]) == (10, 43)
    assert (trial["resumed_from"], trial["resumed_step"] % 7) == ("storage", 1)
    assert files_in(start) == before


@pytest.mark.drill
def test_an_unchanged_script_is_hit_and_blamed_but_its_state_is_not_judged(launcher):
    words = (*REGULAR, "--max-restarts=1", "--faults=hang,preempt", workload("ddp_script"), "0")
    results, _ = drill(launcher, *words, code=1)
    hang, preempt = results["trials"]
    assert (hang["blamed"]["ranks"], preempt["blamed"]["kind"]) == ([hang["rank"]], "preempted")
    assert hang["recover_seconds"] > 0
    assert (results["verdict"], hang["matched"], preempt["matched"]) == ("unproven", None, None)


@pytest.mark.drill
def test_a_deadlock_and_a_spike_are_blamed_and_survived(launcher):
    words = ("--faults=deadlock,spike", "--nproc-per-node=2", workload("spiky_job"), "torch", 100)
    deadlock, spike = drill(launcher, *words, code=0)[0]["trials"]
    assert (deadlock["blamed"]["ranks"], deadlock["matched"]) == ([0, 1], True)
    assert (spike["blamed"]["ranks"], spike["matched"]) == ([spike["rank"]], True)
    assert spike["resumed_step"] < spike["step"]
