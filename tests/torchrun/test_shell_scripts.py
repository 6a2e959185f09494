"""A shell script as the entry point, and the Pythons inside it."""

import os
import signal
import subprocess
import sys
import venv

import pytest

from elaunch.forkserver.spawning import with_interpreter
from elaunch.launcher.targets import target_of
from elaunch.worker.program.messages import PROGRAM_VARIABLE, SITE_FOLDER
from harness import WORKLOADS, Launcher, workload

# It closes every descriptor but the standard streams, as `conda run` does.
WRAPPER = '"$PY" -c "import subprocess, sys; sys.exit(subprocess.run(sys.argv[1:]).returncode)"'


def start(launcher, text, *settings, **env):
    (launcher.folder / "start.sh").write_text(text)
    return launcher.start(*settings, "start.sh", PY=sys.executable, W=WORKLOADS, **env)


def summaries(run):
    return [incident["summary"] for incident in run.status()["incidents"]]


@pytest.fixture
def bare_python(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    return tmp_path / "bare/bin/python"


@pytest.mark.parametrize("runs", ["script", "program"])
@pytest.mark.parametrize(
    ("name", "first_line", "flags"),
    [("start.sh", "", ""), ("start.sh", "#!/bin/sh -u", "u"), ("go", "#!/usr/bin/env bash", "")],
)
def test_a_shell_script_needs_no_executable_bit(
    tmp_path, monkeypatch, runs, name, first_line, flags
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text(f'{first_line}\necho "$1" "$(echo $- | tr -cd u)"')
    _, *command = target_of(None, [name, "a b"], runs)
    assert subprocess.check_output(with_interpreter(command), text=True) == f"a b {flags}\n"


def test_a_python_script_with_no_suffix_is_no_shell_script(tmp_path):
    (script := tmp_path / "train").write_text("#!/home/josh/bin/python\n")
    assert target_of(None, [str(script)], "script") == [str(script)]


@pytest.mark.parametrize("has_elaunch", [True, False])
def test_a_python_that_reaches_no_run_is_unharmed(tmp_path, bare_python, has_elaunch):
    (tmp_path / "sitecustomize.py").write_text("mine = True")
    code = "import sitecustomize, sys; print(sitecustomize.mine, sys.path[1]); sys.exit(3)"
    env = {"PYTHONPATH": f"{SITE_FOLDER}:{tmp_path}", PROGRAM_VARIABLE: f"0:{tmp_path}/gone"}
    python = sys.executable if has_elaunch else bare_python
    done = subprocess.run([python, "-c", code], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (3, f"True {tmp_path}\n", "")


@pytest.mark.slow
def test_jobs_resume_whatever_the_script_does_around_them(launcher):
    text = (
        '"$PY" -c "import missing" 2>/dev/null\n'
        f'{WRAPPER} "$PY" "$W/counter_job.py" 6\n'
        'PYTHONPATH=${PYTHONPATH#*:} "$PY" "$W/counter_job.py" 12\n'
        "true\n"
    )
    settings = ("--nproc-per-node=1", "checkpoint.every=2")
    run = start(launcher, text, *settings, RANK_FAULTS="raise 0 3, kill 0 9").finish()
    raised, killed = summaries(run)
    assert "raised ValueError: a poisoned batch" in raised
    assert "died before its loop ended" in killed
    assert [each["step"] for each in run.notes("step")].count(0) == 1
    assert (run.status()["step"], run.status()["good_step"]) == (12, 12)
    assert "no warm starts" in run.output


@pytest.mark.slow
@pytest.mark.parametrize("to_all", [False, True])
def test_a_preemption_saves_and_the_script_does_not_go_on(launcher, to_all):
    text = '"$PY" "$W/counter_job.py" 0\ntouch went-on\n'
    run = start(launcher, text, "snapshot.memory=0", RANK_FAULTS="wait 0 3")
    pid = run.until(lambda: run.notes("rank_fault"))[0]["pid"]
    run.until(lambda: [rank["pid"] for rank in run.status()["ranks"]] == [pid])
    for each in [run.process.pid, *[os.getpgid(pid), pid] * to_all]:
        os.kill(each, signal.SIGTERM)
    (run.folder / "notes/go").touch()
    assert run.finish(75).status()["good_step"] == run.notes("step")[-1]["step"] + 1
    assert not (run.folder / "went-on").exists()


@pytest.mark.drill
def test_an_unchanged_script_is_watched_in_the_second_of_two_trainings(launcher):
    text = (
        "set -e\n"
        '[ "$TORCHELASTIC_RESTART_COUNT" = 1 ] || RANK_FAULTS= "$PY" "$W/ddp_script.py" 9\n'
        'exec "$PY" "$W/ddp_script.py" 5\n'
    )
    settings = ("--nproc-per-node=2", "--max-restarts=1", "timeouts.step=3")
    run = start(launcher, text, *settings, RANK_FAULTS="hang 1 3").finish()
    assert run.blame() == [("hang", [1], None)]
    assert "hung in sleep_for_good (script.py:" in run.output


@pytest.mark.slow
def test_the_exit_code_decides_for_a_script_without_the_api(launcher):
    text = f'"$PY" -c "import missing" || true\n"$PY" {workload("plain")} || exit\n'
    run = start(launcher, text, "restart.max=2", RANK_FAULTS="raise 0 start, kill 0 end").finish()
    raised, killed = summaries(run)
    assert "raised ValueError: a poisoned batch" in raised
    assert "was killed by SIGKILL" in killed


@pytest.mark.drill
def test_a_job_among_other_pythons_resumes_bit_for_bit(launcher, tmp_path):
    text = (
        '"$PY" -c "import signal; signal.pause()" &\n'
        '"$PY" -c "print(\'prepared\')"\n'
        '"$PY" "$W/torch_job.py" "$("$PY" -c "print(4 * 5)")" | tee "rank-$RANK.txt"\n'
        "\"$PY\" -c \"import elaunch; elaunch.init('torch'); print('evaluated')\"\n"
    )
    run = start(launcher, text, "--nproc-per-node=2", RANK_FAULTS="kill 1 13", PACE=0.1).finish()
    assert run.blame() == [("crash", [1], 13)]
    assert "(memory)" in run.output
    assert run.output.count("evaluated") == 2
    with Launcher(tmp_path / "calm") as other:
        calm = other.start("--nproc-per-node=2", workload("torch_job"), 20).finish()
    digests = [sorted(end["digest"] for end in each.notes("end")) for each in (calm, run)]
    assert digests[0] == digests[1] != []


@pytest.mark.drill
def test_a_stopped_python_is_found_below_the_shell(launcher):
    text = (
        f'PYTHONPATH=$W "$PY" -I -c "import time; time.sleep(5)"; "$PY" {workload("plain")}; true'
    )
    run = start(launcher, text, RANK_FAULTS="freeze 0 start").finish(1)
    assert run.blame() == [("hang", [0], None)]
    assert "stayed stopped by a signal" in run.output
    assert "Add to PYTHONPATH instead of replacing it" in run.output


@pytest.mark.drill
def test_only_the_python_that_trains_is_the_rank(launcher):
    (launcher.folder / "side.py").write_text(
        "import pathlib, time, torch\n"
        "torch.optim.SGD([torch.ones(1)]).step()\n"
        "pathlib.Path('stepped').touch()\n"
        "time.sleep(300)\n"
    )
    (launcher.folder / "train.py").write_text(
        "import os, subprocess, sys, elaunch\n"
        "before = dict(os.environ)\n"
        "job = elaunch.init('torch')\n"
        "child = 'import elaunch; elaunch.init(\"jax\")'\n"
        "subprocess.run([sys.executable, '-c', child], env=before, check=True)\n"
        "state = job.restore({'count': 0})\n"
        "for step in job.steps(3):\n"
        "    job.commit(state)\n"
        "sys.exit(3)\n"
    )
    text = '"$PY" side.py &\nuntil [ -e stepped ]; do sleep 0.1; done\n"$PY" train.py\ntrue'
    run = start(launcher, text, "restart.max=0").finish(1)
    assert (run.folder / "run/logs/attempt-0/rank-0.log").read_text().count("no launcher") == 1
    assert run.status()["good_step"] == 3
    assert "exited with code 3" in summaries(run)[0]
    assert not run.alive()
