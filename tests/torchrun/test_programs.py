"""Programs on other people's frameworks: unchanged, and with an adapter."""

import os
import shutil
import signal
import sys

import pytest

from harness import WORKLOADS, Launcher, workload

STEPS = 20
ENV = {"PYTHONPATH": WORKLOADS, "HF_HUB_OFFLINE": 1}


def start(launcher, name, *arguments, settings=(), **env):
    words = ("--nproc-per-node=2", *settings, workload(f"programs/with_{name}"), *arguments)
    return launcher.start(*words, **ENV, **env)


def first_steps(run):
    """Where each of rank 0's processes began."""
    firsts = {}
    for each in run.notes("step"):
        if each["rank"] == 0:
            firsts.setdefault(each["pid"], each["step"])
    return list(firsts.values())


@pytest.mark.drill
@pytest.mark.parametrize("name", ["trainer", "accelerate", "lightning", "fsdp2", "hydra"])
def test_an_unchanged_program_is_killed_and_wedged_and_recovers(launcher, name):
    arguments = [f"+steps={STEPS}"] if name == "hydra" else ["unchanged", STEPS]
    settings = ("--max-restarts=2", "timeouts.step=8")
    run = start(launcher, name, *arguments, settings=settings, RANK_FAULTS="kill 1 7, hang 0 13")
    assert run.process.wait(400) == 0, run.output
    assert len(run.notes("rank_fault")) == 2
    assert run.blame() == [("crash", [1], None), ("hang", [0], None)]
    assert first_steps(run) == [0, 5, 10]
    assert [each["step"] for each in run.notes("end")] == [STEPS] * 2


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("mpirun"), reason="it needs Open MPI")
def test_mpirun_as_one_worker_is_restarted_and_leaves_nothing_behind(launcher):
    (launcher.folder / "part.py").write_text(
        "import os, script\n"
        "script.note('up', attempt=script.ATTEMPT, size=os.environ['OMPI_COMM_WORLD_SIZE'])\n"
        "script.ATTEMPT or script.sleep_for_good()\n"
    )
    mpirun = ("mpirun", "--allow-run-as-root", "--oversubscribe", "-np", 2)
    run = launcher.start(
        "--max-restarts=1", "--no-python", *mpirun, sys.executable, "part.py", **ENV
    )
    run.until(lambda: len(run.notes("up")) == 2 and len(run.status()["ranks"]) == 2)
    os.kill(run.status()["ranks"][1]["pid"], signal.SIGKILL)
    assert run.finish().blame() == [("crash", [1], None)]
    assert [(n["attempt"], n["size"]) for n in run.notes("up")] == [(0, "2")] * 2 + [(1, "2")] * 2
    assert not run.alive()


def preempt(run):
    """While rank 0 waits in a step. All of the ranks get the signal too, as under Slurm."""
    run.until(lambda: "wait" in [each["kind"] for each in run.notes("rank_fault")])
    for pid in [run.process.pid, *(rank["pid"] for rank in run.status()["ranks"])]:
        os.kill(pid, signal.SIGTERM)
    (run.folder / "notes/go").touch()
    assert not run.finish(75).notes("end")
    return run.status()["good_step"]


@pytest.mark.slow
def test_a_trainer_that_is_no_job_resumes_only_what_is_whole_and_saves_on_preemption(launcher):
    run = start(launcher, "trainer", "own", STEPS, RANK_FAULTS="kill 1 7, wait 0 12")
    assert preempt(run) in (13, 14)
    saved, out = run.status()["good_step"], run.folder / "out"
    for step, file in [(15, "optimizer.pt"), (16, "model.safetensors"), (17, "trainer_state.json")]:
        torn = shutil.copytree(out / f"checkpoint-{saved}", out / f"checkpoint-{step}") / file
        os.truncate(torn, torn.stat().st_size - 9)

    assert "another experiment" in start(launcher, "trainer", "own", 99).finish(2).output
    other = start(launcher, "trainer", "own", STEPS, settings=["run.dir=other"]).finish(2)
    assert "the checkpoints of another run" in other.output
    status = start(launcher, "trainer", "own", STEPS).finish().status()
    assert "resumes only from the framework's own checkpoints" in run.output
    assert first_steps(run) == [0, 5, saved]
    assert run.blame()[0] == ("crash", [1], 7)
    assert (status["step"], status["good_step"]) == (STEPS, STEPS)
    assert len(list(out.glob("unfinished-*"))) == 3
    assert {"loss", "eval_loss"} <= status["metrics"].keys()


@pytest.mark.drill
def test_a_trainer_with_the_callback_ends_with_the_same_weights(launcher, tmp_path):
    with Launcher(tmp_path / "calm") as other:
        calm = start(other, "trainer", "adapted", STEPS).finish()
    settings, rank_faults = ["timeouts.step=8"], "kill 1 7, hang 0 13"
    run = start(
        launcher, "trainer", "adapted", STEPS, settings=settings, RANK_FAULTS=rank_faults
    ).finish()
    assert run.blame() == [("crash", [1], 7), ("hang", [0], 13)]
    assert len({each["digest"] for each in calm.notes("end") + run.notes("end")}) == 1


@pytest.mark.slow
def test_a_fit_that_is_no_job_resumes_only_what_is_whole_and_saves_on_preemption(launcher):
    run = start(launcher, "lightning", "own", STEPS, RANK_FAULTS="kill 1 7, wait 0 12")
    saved = preempt(run)
    assert saved in (13, 14)
    whole = run.folder / f"run/lightning/fit-1/elaunch-step-{saved}.ckpt"
    whole.with_name("last.ckpt").write_bytes(whole.read_bytes()[:-99])

    status = start(launcher, "lightning", "own", STEPS).finish().status()
    assert first_steps(run) == [0, 5, saved]
    assert run.blame()[0] == ("crash", [1], 7)
    assert "themselves" not in run.output, "its imports are shared"
    assert [each["rank"] for each in run.notes("first rank")] == [0] * 3
    assert (status["step"], "loss" in status["metrics"]) == (STEPS, True)
