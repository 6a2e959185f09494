"""What the command inherits from a shell: children, closed streams and limits."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from harness import ELAUNCH, PATIENCE, environment, is_alive, wait_for, workload


def bash(folder, line, **options):
    command, env = ["bash", "-c", line], environment(folder, E=ELAUNCH, PY=sys.executable)
    return subprocess.run(command, cwd=folder, env=env, timeout=PATIENCE, text=True, **options)


def pid_in(file):
    return int(wait_for(lambda: file.exists() and file.read_text()))


@pytest.mark.slow
def test_inherited_children_and_their_orphans_live_and_the_runs_own_do_not(launcher):
    folder = launcher.folder
    (folder / "side.sh").write_text(
        "until [ -e begun ]; do sleep 0.1; done\n"
        "(setsid sleep 300 & echo $! >orphan.pid)\n"
        "exec sleep 300\n"
    )
    line = f"sh side.sh & echo $! >side.pid; exec {ELAUNCH} {workload('plain')} 2> >(tee log)"
    run = launcher.run(["setsid", "bash", "-c", line], DAEMON=1, RANK_FAULTS="hang 0 start")
    run.until(lambda: run.notes("rank_fault") and run.notes("daemon"))
    (folder / "begun").touch()
    others = [psutil.Process(pid_in(folder / f"{name}.pid")) for name in ("side", "orphan")]
    run.family.update(others)
    run.process.send_signal(signal.SIGTERM)
    run.finish(75)
    assert all(map(is_alive, others))
    wait_for(lambda: "■ preempted" in (folder / "log").read_text())
    wait_for(lambda: set(run.alive()) == set(others), lambda: str(run.alive()))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_with_inherited_children_a_signal_arrives_once_and_the_exit_is_the_same(launcher, number):
    (launcher.folder / "main.py").write_text(
        "import os, signal\n"
        "from elaunch.cli import process_setup\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGRTMIN])\n"
        "process_setup.fork_if_has_children()\n"
        "print(os.getpid(), flush=True)\n"
        "signal.sigwait([signal.SIGRTMIN])\n"  # these queue, so a duplicate would show
        "signal.sigwait([signal.SIGINT])\n"
        "os._exit(7 + (signal.SIGRTMIN in signal.sigpending()))\n"
    )
    run = launcher.run(["setsid", "bash", "-c", f"cat <(sleep 9) & exec {sys.executable} main.py"])
    inner = psutil.Process(int(run.until(lambda: run.output)))
    assert inner.pid != run.process.pid
    for child in psutil.Process(run.process.pid).children(recursive=True):
        if child != inner:
            child.kill()
    os.killpg(run.process.pid, signal.SIGRTMIN)
    wait_for(lambda: not pending_signals(run.process.pid))
    os.killpg(run.process.pid, number)
    run.finish(7 if number == signal.SIGINT else -number)
    wait_for(lambda: not is_alive(inner))


def pending_signals(pid):
    with open(f"/proc/{pid}/status") as status:
        return any(int(line.split()[1], 16) for line in status if line.startswith("ShdPnd"))


@pytest.mark.parametrize(
    "closed", ["<&-", ">&-", "2>&-", "<&- >&- 2>&-", "1</dev/null 2</dev/null"]
)
def test_a_closed_stream_changes_no_exit_code(tmp_path, closed):
    line = f'"$E" --version {closed}; a=$?; "$E" --no-such-option {closed}; echo $a $? >codes'
    assert "no-such-option" not in bash(tmp_path, line, capture_output=True).stdout
    assert (tmp_path / "codes").read_text() == "0 2\n"


def test_a_message_that_nobody_reads_changes_no_exit_code(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as gone:
        assert bash(tmp_path, '"$E" status nowhere', stderr=gone).returncode == 2


@pytest.mark.slow
def test_launch_with_closed_streams_keeps_output_out_of_the_runs_files(tmp_path):
    (tmp_path / "train.py").write_text("import sys\nprint('a rank wrote', repr(sys.stdin.read()))")
    (tmp_path / "main.py").write_text(
        "import elaunch\n"
        "state = elaunch.launch('train.py', settings={'run.dir': 'run'})['state']\n"
        "raise SystemExit(state != 'finished')\n"
    )
    assert bash(tmp_path, '"$PY" main.py <&- >&- 2>&-').returncode == 0
    files = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert [path.name for path in files if b"a rank wrote" in path.read_bytes()] == ["rank-0.log"]


@pytest.mark.slow
def test_ranks_keep_a_soft_limit_on_files_that_elaunch_outgrows(tmp_path):
    line = """ulimit -Sn 64; "$E" --nproc-per-node=16 --no-python sh -c 'ulimit -Sn'"""
    done = bash(tmp_path, line, capture_output=True)
    assert (done.returncode, done.stdout.split()) == (0, ["64"] * 16), done.stderr


@pytest.mark.slow
def test_the_agents_error_is_on_the_console_and_in_the_incident(tmp_path):
    line = 'ulimit -n 128; "$E" run.dir=run --nproc-per-node=32 --no-python sleep 100'
    done = bash(tmp_path, line, capture_output=True)
    assert done.returncode == 1
    assert "failed: OSError: [Errno 24] Too many open files" in done.stderr
    assert "`ulimit -n`" in done.stderr
    status = json.loads(bash(tmp_path, '"$E" status run --json', capture_output=True).stdout)
    assert "Traceback" in status["incidents"][0]["evidence"]


def test_a_limit_on_files_that_ray_would_hang_at_is_refused(tmp_path):
    done = bash(tmp_path, 'ulimit -n 48; "$E" --no-python true', capture_output=True)
    assert done.returncode == 2
    assert "the limit is 48 open files" in done.stderr


def test_a_shell_script_with_windows_line_ends_is_refused_with_a_fix_that_works(tmp_path):
    (tmp_path / "my start.sh").write_bytes(b"#!/bin/sh\r\nset -e\r\n")
    done = bash(tmp_path, '"$E" "my start.sh"', capture_output=True)
    assert done.returncode == 2
    assert bash(tmp_path, done.stderr.partition("Convert it with: ")[2]).returncode == 0
    assert (tmp_path / "my start.sh").read_bytes() == b"#!/bin/sh\nset -e\n"
