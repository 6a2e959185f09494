"""The same command resumes, another experiment does not, and nothing silently starts over."""

import os
import shlex
import shutil
import signal

import pytest

import elaunch
from harness import Launcher, workload

JOB = ("workers.per_node=2", "checkpoint.every=2", workload("counter_job"))


pytestmark = pytest.mark.xdist_group("resuming")  # so that the finished run is made once


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    with Launcher(tmp_path_factory.mktemp("finished")) as launcher:
        return launcher.start(*JOB, 6).finish().folder / "run"


@pytest.fixture
def checkpoints(finished, tmp_path):
    """Steps 2, 4 and 6 of a run in this test's folder."""
    return shutil.copytree(finished, tmp_path / "run") / "checkpoints"


def first_step(run):
    return min(note["step"] for note in run.notes("step"))


def damage(checkpoint):
    file = min(checkpoint.glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-1] + b"?")


def test_another_experiment_is_refused_until_the_user_chooses(launcher, checkpoints):
    refused = launcher.start(*JOB, 8).finish(2).output
    assert 'arguments: was ["6"], is ["8"]' in refused
    assert all(way in refused for way in ("run.name", "run.resume=always", "run.resume=never"))
    assert first_step(launcher.start("run.resume=always", *JOB, 8).finish()) == 6


def test_the_setting_that_a_refusal_shows_extends_the_run(launcher, checkpoints):
    longer = (*JOB, 8, "--lr", "-1e-3")
    (setting,) = shlex.split(launcher.start(*longer).finish(2).output.rpartition(" add ")[2])
    assert setting == "run.may_change=[1,--lr]"
    run = launcher.start(setting, *longer).finish()
    assert first_step(run) == 6
    assert 'run.may_change allows:\n  arguments: was ["6"], is ["8", "--lr", "-1e-3"]' in run.output
    # The checkpoint has recorded the new arguments.
    assert "already finished at step 8" in launcher.start(*longer).finish().output


def test_resume_never_moves_the_old_run_aside_and_deletes_nothing(launcher, checkpoints):
    (checkpoints.parent / "mine.txt").write_text("mine")
    run = launcher.start("run.resume=never", *JOB, 3).finish()
    assert (first_step(run), run.status()["step"]) == (0, 3)
    (aside,) = checkpoints.glob("set-aside/*")
    assert elaunch.load(aside)["count"][0] == 6
    assert run.status("run/set-aside/1")["step"] == 6
    assert (checkpoints.parent / "mine.txt").exists()


def test_a_run_whose_checkpoints_are_gone_does_not_start_over_unasked(
    launcher, checkpoints, finished
):
    shutil.rmtree(checkpoints)
    for setting in ("run.resume=auto", "run.resume=always", f"checkpoint.init_from={finished}"):
        assert "stored step 6" in launcher.start(setting, *JOB, 6).finish(2).output
    assert not checkpoints.exists()


def test_a_launch_says_that_it_falls_back_to_an_older_checkpoint(launcher, checkpoints):
    shutil.rmtree(checkpoints / "step-00000006")
    run = launcher.start(*JOB, 6).finish()
    assert "the run had stored step 6, but the newest checkpoint" in run.output
    assert first_step(run) == 4


def test_a_restart_falls_back_with_a_warning_but_never_starts_over(launcher, finished):
    source = f"checkpoint.start_from={finished}/checkpoints/step-00000002"
    job = (source, "snapshot.memory=0", "checkpoint.every=2", workload("counter_job"), 9)
    run = launcher.start(*job, RANK_FAULTS="wait 0 7 0,wait 0 5 1")
    checkpoints = launcher.folder / "run/checkpoints"
    for faults, gone in enumerate([checkpoints / "step-00000006", checkpoints], start=1):
        run.until(lambda faults=faults: len(run.notes("rank_fault")) == faults)
        shutil.rmtree(gone)
        os.kill(run.notes("rank_fault")[-1]["pid"], signal.SIGKILL)
    run.finish(1)
    assert [note["step"] for note in run.notes("step")] == [2, 3, 4, 5, 6, 4]
    assert "the checkpoint of step 6 is gone" in run.output
    assert "stored step 4" in run.output
    assert [kind for kind, *_ in run.blame()] == ["crash", "crash", "storage"]
    assert "stored step 4" in launcher.start(*job).finish(2).output
    # Naming another source is a choice of where to go on.
    launcher.start(f"checkpoint.start_from={finished}", *job[1:]).finish()


def test_a_new_run_that_takes_no_step_is_refused_until_it_gets_more(launcher, finished):
    job = (f"checkpoint.start_from={finished}", workload("counter_job"))
    assert "checkpoint.init_from" in launcher.start(*job, 4).finish(2).output
    assert first_step(launcher.start(*job, 7).finish()) == 6
    assert "already finished at step 7" in launcher.start(*job, 7).finish().output


@pytest.mark.slow
def test_a_new_run_folder_learns_from_the_mirror_that_checkpoints_are_gone(launcher):
    job = ("checkpoint.url=store", "snapshot.memory=0", "restart.max=0", *JOB, 6)
    launcher.start(*job, RANK_FAULTS="kill 0 3").finish(1)
    for gone in ("run", "store/step-00000002"):
        shutil.rmtree(launcher.folder / gone)
    assert "stored step 2" in launcher.start(*job).finish(2).output


@pytest.mark.slow
def test_start_from_passes_over_the_loops_of_earlier_epochs(launcher, finished):
    (launcher.folder / "epochs.py").write_text(
        "import elaunch, numpy as np\n"
        "job = elaunch.init('jax')\n"
        "state = job.restore({'count': np.full(4, 0)})\n"
        "for end in (3, 6, 9):\n"
        "    for step in job.steps(end):\n"
        "        job.commit(state)\n"
    )
    run = launcher.start(f"checkpoint.start_from={finished}", "epochs.py").finish()
    assert run.status()["step"] == 9


def test_start_from_rewinds_on_another_world_size_and_only_reads(launcher, finished):
    before = {path: path.stat().st_mtime_ns for path in finished.rglob("*")}
    source = f"checkpoint.start_from={finished}/checkpoints/step-00000004"
    run = launcher.start(source, workload("counter_job"), 9).finish()
    assert first_step(run) == 4
    assert elaunch.load(run.folder / "run/checkpoints")["count"][0] == 9
    assert {path: path.stat().st_mtime_ns for path in finished.rglob("*")} == before


def test_a_damaged_checkpoint_is_named_kept_and_passed_over_by_all_ranks(launcher, checkpoints):
    damage(checkpoints / "step-00000006")
    run = launcher.start(*JOB, 6).finish()
    assert sorted(note["step"] for note in run.notes("step")) == [4, 4, 5, 5]
    assert "step-00000006, which is damaged" in run.status()["warnings"][0]["text"]
    assert (checkpoints / "damaged-step-00000006-1/manifest.json").exists()
    assert elaunch.load(checkpoints / "step-00000006")["count"][0] == 6


def test_with_all_damaged_the_run_stops_and_leaves_them_in_place(launcher, checkpoints):
    for checkpoint in checkpoints.glob("step-*"):
        (checkpoint / "manifest.json").write_text("{")
    run = launcher.start(*JOB, 6).finish(1)
    assert run.output.count("every checkpoint in") == 1
    assert not run.notes("step")
    assert len(list(checkpoints.glob("step-*/manifest.json"))) == 3


def test_state_that_does_not_fit_stops_the_run_with_no_restart(launcher, checkpoints):
    run = launcher.start(*JOB, 6, SIZE=5).finish(1)
    assert "count: stored int64[4], wanted int64[5]" in run.output
    assert "Traceback" not in run.output
    assert len(run.blame()) == 1


def test_state_that_differs_by_rank_is_refused_at_the_first_save(launcher):
    run = launcher.start(*JOB, 6, DIFFER=1).finish(1)
    assert "different values at count" in run.output
    assert "PerRank" in run.output
    assert not list(run.folder.glob("run/checkpoints/step-*"))


@pytest.mark.slow
def test_a_second_job_on_the_same_url_ends_the_first(launcher):
    job = ("checkpoint.url=shared", "checkpoint.every=2", workload("counter_job"), 6)
    first = launcher.start(*job, RANK_FAULTS="wait 0 3")
    first.until(lambda: first.notes("rank_fault"))
    launcher.start("run.dir=other", *job).finish()
    commits = {path: path.read_bytes() for path in launcher.folder.glob("shared/step-*/*")}
    (launcher.folder / "notes/go").touch()
    assert "a newer launcher has taken over" in first.finish(1).output
    assert {path: path.read_bytes() for path in launcher.folder.glob("shared/step-*/*")} == commits


@pytest.mark.slow
def test_a_new_run_folder_waits_for_the_store_if_it_is_told_to(launcher):
    job = ("checkpoint.url=store", "checkpoint.wait_at_launch=true", *JOB, 2)
    store = launcher.folder / "store"
    store.symlink_to(store.name)  # every call on it fails
    assert "waiting" in launcher.start("checkpoint.max_outage=0.1", *job).finish(2).output

    run = launcher.start(*job)
    run.until(lambda: "waiting for the store" in run.output)
    store.unlink()
    run.finish()
    assert list(store.glob("step-*"))


@pytest.mark.slow
def test_a_launch_waits_for_a_store_that_the_run_has_used_before(launcher):
    checkpoints = launcher.start(*JOB, 2).finish().folder / "run/checkpoints"
    away = checkpoints.rename(checkpoints.with_name("away"))
    checkpoints.symlink_to(checkpoints.name)  # every call on it fails
    elsewhere = launcher.start("checkpoint.url=run/checkpoints/other", *JOB, 2).finish(2)
    assert "waiting" not in elsewhere.output
    assert "waiting" in launcher.start("checkpoint.max_outage=0.1", *JOB, 2).finish(2).output

    run = launcher.start(*JOB, 2)
    run.until(lambda: "waiting for the store" in run.output)
    checkpoints.with_name("link").symlink_to(away)
    checkpoints.with_name("link").replace(checkpoints)
    assert "already finished at step 2" in run.finish().output


STOPS_BETWEEN_EPOCHS = """
import os, elaunch
job = elaunch.init("torch")
state = job.restore({"last": 0})
for epoch in range(3):
    for step in job.steps(2 * epoch + 2):
        if step == 5 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os._exit(1)
        job.commit(state)
    if job.step > 2 * epoch + 2:
        break
"""


def test_a_restart_that_never_gets_back_to_its_loop_is_not_a_success(launcher):
    (launcher.folder / "train.py").write_text(STOPS_BETWEEN_EPOCHS)
    run = launcher.start("checkpoint.every=1", "snapshot.memory=0", "train.py").finish(2)
    assert "ended after its loop up to step 2, but the run is at step 5" in run.output
