"""Rewinding a run that has stopped, also when the command is killed or another runs beside it."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import elaunch
from elaunch.checkpoint import step_folders
from elaunch.checkpoint.storage import LocalStore, open_folder
from elaunch.cli import steer
from elaunch.journal import rewinds, status, stop_marker
from elaunch.journal.requests import RequestFolder
from elaunch.protocol.steering import SteeringRequest
from harness import ROOT


class Killed(BaseException):
    pass


@pytest.fixture
def run(tmp_path):
    """A finished run, whose one checkpoint is copied to steps 1, 2, 3 and 4."""
    folder = shutil.copytree(ROOT / "tests/stored/run-v1", tmp_path / "run")
    *_, newest = sorted(folder.glob("checkpoints/step-*"))
    for step in (1, 3, 4):
        shutil.copytree(newest, newest.with_name(step_folders.step_name(step)), dirs_exist_ok=True)
    return folder


def files(folder):
    return {it.relative_to(folder): it.read_bytes() for it in folder.rglob("*") if it.is_file()}


def stored(folder):
    return step_folders.committed_steps(open_folder(folder))


def test_later_checkpoints_are_set_aside_whole_and_the_journal_says_so(run):
    later = files(run / "checkpoints/step-00000004")
    result = elaunch.rewind_run(run, 2, [range(5, 8), 9])
    assert result["message"].startswith(
        "rewound to step 2; 2 checkpoints set aside in set-aside/rewind-1; steps 5-7, 9 left out"
    )
    assert stored(run / "checkpoints") == [1, 2]
    assert files(run / "checkpoints/set-aside/rewind-1/step-00000004") == later
    found = status.as_json(status.read(run))
    assert (found["state"], found["step"], found["good_step"]) == ("interrupted", 2, 2)
    assert (found["skipped"], found["rewinds"][0]["set_aside"]) == ([5, 6, 7, 9], (3, 4))


def test_skips_add_up_until_they_are_cleared(run):
    elaunch.rewind_run(run, 3, [5])
    elaunch.rewind_run(run, 3, [7])
    assert (status.read(run).skipped, status.read(run).launch.branch) == ([5, 7], 1)
    elaunch.rewind_run(run, 0, [6], clear_skips=True)
    assert (status.read(run).skipped, status.read(run).launch.branch) == ([6], 2)
    assert stored(run / "checkpoints") == []


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ("rewind --to 7", "The stored steps are 1, 2, 3, 4"),
        ("rewind --to 1.5", "a step's number"),
        ("rewind --to=-1", "a step's number"),
        ("rewind --to 2 --skip 0:1", "already includes it"),
        ("rewind --to 2 --skip 5:5", "A to B-1"),
        ("rewind --to 2 --skip 5-9", "A to B-1"),
        ("rewind --to 2 --skip 2:999999999999999", "at most 5000"),
        ("rewind --to 2 --timeout soon", "not a duration"),
        ("save", r"not running \(finished\)"),
        ("stop", "nothing to stop"),
        ("restart", "nothing to restart"),
    ],
)
def test_bad_input_changes_nothing(run, words, told):
    before, (command, *rest) = files(run), words.split()
    with pytest.raises(elaunch.UsageError, match=told):
        steer.main([command, str(run), *rest])
    assert files(run) == before


def test_a_damaged_step_is_refused(run):
    next(run.glob("checkpoints/step-00000003/*.safetensors")).unlink()
    with pytest.raises(elaunch.UsageError, match="step 3 is damaged"):
        elaunch.rewind_run(run, 3)


def test_a_kill_before_any_write_leaves_either_the_old_run_or_the_rewound_one(run, monkeypatch):
    def counted(method):
        def call(*arguments, **options):
            if next(writes, None) is None:
                raise Killed
            return method(*arguments, **options)

        return call

    outcomes = []
    for allowed in range(100):
        folder, writes = shutil.copytree(run, run.with_name(str(allowed))), iter(range(allowed))
        root = open_folder(folder / "checkpoints")
        try:
            with monkeypatch.context() as patch:
                for name in ("move", "publish"):
                    patch.setattr(LocalStore, name, counted(getattr(LocalStore, name)))
                elaunch.rewind_run(folder, 1, [8])
            break
        except Killed:
            outcomes.append(rewinds.current_steps(root))
        rewinds.complete(root, lambda: None)
        assert step_folders.committed_steps(root) == outcomes[-1]
        assert len([*folder.glob("checkpoints/**/manifest.json")]) == 4
    assert outcomes == [[1, 2, 3, 4]] * 2 + [[1]] * 4


def test_two_rewinds_at_once_are_made_one_after_the_other(run):
    with ThreadPoolExecutor() as pool:
        [*pool.map(lambda skip: elaunch.rewind_run(run, 2, [skip]), (5, 6, 7))]
    found = status.read(run)
    assert ([it.number for _, it in found.rewinds], found.skipped) == ([1, 2, 3], [5, 6, 7])


def test_a_request_is_either_accepted_or_withdrawn(run):
    requests = RequestFolder(open_folder(run), status.read(run).launch)
    for name in "abc":
        requests.submit(SteeringRequest(name, "save"))
    next(run.glob("requests/*-c.request.json")).write_text('{"command": "dance"}')
    assert (requests.withdraw("a"), requests.waiting()) == (True, ["b", "c"])
    assert [requests.accept(name) for name in "abc"] == [None, SteeringRequest("b", "save"), None]
    assert (requests.withdraw("b"), requests.read_reply("c").outcome) == (False, "refused")


def test_a_stop_holds_only_for_a_relaunch_by_the_same_job(tmp_path):
    root, job = open_folder(tmp_path), {"SLURM_JOB_ID": "7"}
    stop_marker.write(root, stop_marker.scheduler_job(job))
    requeued = {"SLURM_RESTART_COUNT": "1"}
    launches = [job | requeued, job, {"SLURM_JOB_ID": "8"} | requeued, {}]
    assert [stop_marker.stopped_job(root, it) for it in launches] == ["Slurm job 7", *[None] * 3]


def test_runs_are_listed_at_any_depth_and_a_bad_one_hides_no_other(run, tmp_path):
    shutil.copytree(run, tmp_path / "sweep/seed=1")
    events = next(shutil.copytree(run, tmp_path / "later").glob("journal/*.events.jsonl"))
    events.write_text('{"format":"elaunch-journal","version":99}\n')
    (tmp_path / "notes/journal").mkdir(parents=True)
    found = {it["path"]: (it["state"], it["step"]) for it in elaunch.list_runs(tmp_path)}
    assert found == {
        str(run): ("finished", 2),
        str(tmp_path / "sweep/seed=1"): ("finished", 2),
        str(tmp_path / "later"): ("unreadable", None),
    }
    with pytest.raises(elaunch.UsageError, match="there is no folder"):
        elaunch.list_runs(tmp_path / "typo")
