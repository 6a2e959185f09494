"""A run folder or a console that stalls, or fills up, costs a job nothing."""

import errno
import functools
import itertools
import os
import re
import signal
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from elaunch.frameworks.jax import compile_caches
from elaunch.journal import jsonl
from elaunch.system.blocking import RepeatedCall
from harness import ELAUNCH, Launcher, elaunch, environment, free_port, notes, wait_for, workload
from stalling import NetworkMount

JOB = workload("chatty_job")
STALLED, RECOVERED = "has not answered for", "answers again"


@pytest.fixture
def mount(tmp_path):
    with NetworkMount(tmp_path / "nfs") as mounted:
        yield mounted


@pytest.fixture
def launcher(tmp_path, mount):
    with Launcher(tmp_path) as started:
        yield started
        mount.resume()  # or a failed test's processes could not be killed


def takes_steps(run, count=20):
    before = len(run.notes("step"))
    run.until(lambda: len(run.notes("step")) >= before + count)


def tell(run, what):
    (run.folder / "notes" / what).touch()


def numbers_in(log):
    return [int(number) for number in re.findall(r"^line (\d+) ", log.read_text(), re.M)]


def is_unbroken(numbers):
    return numbers == list(range(numbers[0], numbers[-1] + 1))


@pytest.mark.slow
def test_a_job_crashes_restarts_and_ends_while_its_run_folder_is_stalled(launcher, mount):
    run = launcher.start("run.dir=nfs/run", "--max-restarts=1", JOB)
    takes_steps(run)
    with mount.stalled():
        run.until(lambda: STALLED in run.output)
        takes_steps(run)
        tell(run, "crash")
        run.until(lambda: len({each["pid"] for each in run.notes("step")}) == 2)
        tell(run, "stop")
        run.until(lambda: "to write the rest" in run.output)
    status = run.finish().status("nfs/run")
    assert mount.blocked_calls
    assert (status["state"], [it["kind"] for it in status["incidents"]]) == ("finished", ["crash"])
    assert STALLED in status["warnings"][0]["text"]
    logs = sorted(mount.server.glob("run/logs/attempt-*/rank-0.log"))
    assert [n for log in logs for n in numbers_in(log)] == [n["step"] for n in run.notes("step")]
    assert "ValueError: a poisoned batch" in logs[0].read_text()


@pytest.mark.drill
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_checkpoints_in_a_stalled_run_folder_stop_neither_steps_nor_a_restart(
    launcher, mount, framework
):
    settings = "run.dir=nfs/run", "checkpoint.every=10", "monitor.tensorboard=true"
    run = launcher.start(*settings, JOB, "api", FRAMEWORK=framework)
    run.until(lambda: list(mount.server.glob("run/checkpoints/step-*/manifest.json")))
    with mount.stalled():
        takes_steps(run, 100)
        tell(run, "crash")
        run.until(lambda: "(memory)" in run.output)
        takes_steps(run, 100)
    stored = len(list(mount.server.glob("run/checkpoints/step-*")))
    takes_steps(run, 100)
    tell(run, "stop")
    status = run.finish().status("nfs/run")
    assert stored
    assert [it["kind"] for it in status["incidents"]] == ["crash"]
    assert "until the store catches up" in run.output
    assert elaunch("checkpoint", "verify", "nfs/run", cwd=run.folder).returncode == 0


@pytest.mark.slow
def test_a_stall_that_begins_during_a_read_of_jaxs_cache_makes_it_a_miss(mount):
    def read(*_):
        mount.stall()
        return os.listdir(mount.path)

    cache = SimpleNamespace(get_executable_and_time=read)
    folder = RepeatedCall(lambda: os.statvfs(mount.path))
    compile_caches._skip_reads_in_a_stall(SimpleNamespace(default_backend=str), cache, folder)
    try:
        assert cache.get_executable_and_time("key") == (None, None)
    finally:
        mount.resume()
    assert mount.blocked_calls


@pytest.mark.drill
@pytest.mark.parametrize("cadence", ["10", "1s"])
def test_two_nodes_train_through_a_stall_of_a_minute(launcher, mount, cadence):
    """The script and the working directory are on that file system too."""
    for name in ("chatty_job", "script"):
        (mount.path / f"{name}.py").write_text(Path(workload(name)).read_text())
    words = ["env", f"--chdir={mount.path}", ELAUNCH, "run.dir=run", f"checkpoint.every={cadence}"]
    words += ["--nnodes=2", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    head, follower = (
        launcher.run([*words, f"--node-rank={rank}", "chatty_job.py", "api"], ELAUNCH_TOKEN="t")
        for rank in (0, 1)
    )
    head.until(lambda: list(mount.server.glob("run/checkpoints/step-*/manifest.json")))
    began = time.time()
    with mount.stalled():
        head.until(lambda: time.time() > began + 60)
    head.until(lambda: RECOVERED in head.output and RECOVERED in follower.output)
    takes_steps(head, 100)
    tell(head, "stop")
    follower.finish()
    assert head.finish().status("nfs/run")["incidents"] == []
    times = [it["time"] for it in head.notes("step") if it["time"] > began]
    longest = max(b - a for a, b in itertools.pairwise(times))
    print(f"the longest pause between steps: {longest:.1f} s")
    assert longest < 30
    for log in (mount.server / f"run/logs/attempt-0/rank-{rank}.log" for rank in (0, 1)):
        assert is_unbroken(numbers_in(log))


@pytest.mark.drill
def test_a_signal_stops_the_ranks_while_the_run_folder_is_stalled(launcher, mount):
    run = launcher.start("run.dir=nfs/run", "timeouts.shutdown=3s", JOB, "api")
    takes_steps(run)
    with mount.stalled():
        run.until(lambda: STALLED in run.output)
        run.process.send_signal(signal.SIGTERM)
        run.until(lambda: "the last lines of its logs were not written" in run.output)
        assert "■ preempted" in run.output
        assert not run.named("chatty_job")
    run.finish(75)


@pytest.mark.drill
def test_output_beyond_the_buffer_is_dropped_and_the_log_says_so(launcher, mount):
    run = launcher.start("run.dir=nfs/run", "--redirects=3", JOB, STEP_LINES=2000)
    takes_steps(run, 1)
    with mount.stalled():
        run.until(lambda: "oldest lines are dropped" in run.output)
        takes_steps(run, 400)  # another 170 MB for each of two files
        launchers_memory = psutil.Process(run.process.pid).memory_info().rss
    tell(run, "stop")
    run.finish()
    log = mount.server / "run/logs/attempt-0/rank-0.log"
    assert "of output is missing here: the disk was too far behind" in log.read_text()
    assert numbers_in(log)[-1] == (run.notes("step")[-1]["step"] + 1) * 2000 - 1
    print(f"the launcher's memory: {launchers_memory >> 20} MiB")
    assert launchers_memory < 250 << 20


@pytest.mark.drill
def test_a_console_that_nobody_reads_loses_only_its_own_copy(tmp_path):
    command, env = [ELAUNCH, "run.dir=run", JOB], environment(tmp_path, STEP_LINES=2000)
    pipe = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=tmp_path, env=env, **pipe) as process:
        try:
            wait_for(lambda: len(notes(tmp_path, "step")) > 250)  # over 100 MB
            (tmp_path / "notes/stop").touch()
            wait_for(lambda: "finished" in elaunch("status", "run", cwd=tmp_path).stdout)
            shown = process.stdout.read()
        finally:
            process.kill()
    assert b"the console is too far behind" in shown
    assert "✓ finished".encode() in shown
    assert "waiting for the console" in elaunch("status", "run", "--json", cwd=tmp_path).stdout
    assert is_unbroken(numbers_in(tmp_path / "run/logs/attempt-0/rank-0.log"))


@pytest.mark.drill
def test_a_run_that_ends_in_a_full_folder_has_finished(launcher, mount):
    run = launcher.start("run.dir=nfs/run", "checkpoint.url=store", JOB)
    takes_steps(run)
    mount.fail_writes(errno.EDQUOT)
    run.until(lambda: "its logs will have gaps" in run.output)
    tell(run, "stop")
    run.finish()
    assert [run.status(place)["state"] for place in ("nfs/run", "store")] == ["finished"] * 2


@pytest.mark.drill
def test_a_run_on_a_file_system_without_locks_is_watched_guarded_and_steered(tmp_path):
    with NetworkMount(tmp_path / "run", lock_error=errno.ENOSYS) as mount, Launcher(tmp_path) as at:
        run = at.start(JOB)
        takes_steps(run)
        assert run.status()["state"] == "running"
        assert mount.failed_calls()
        assert "another launcher" in at.start(JOB).finish(2).output
        run.kill_all()
        assert run.status()["state"] == "dead"
        takes_steps(run := at.start(JOB))
        assert elaunch("stop", "run", cwd=tmp_path).returncode == 0
        assert run.finish(130).status()["state"] == "interrupted"
        assert "launcher.owner" not in os.listdir(mount.server)


@pytest.mark.drill
def test_hosts_with_their_own_caches_launch_and_then_swap_roles(tmp_path):
    """The follower is first, so it caches that the head's files are missing."""
    server = tmp_path / "server"
    with (
        NetworkMount(tmp_path / "a", server, cache=600),
        NetworkMount(tmp_path / "b", server, cache=600),
        Launcher(tmp_path) as launcher,
    ):
        for head_mount, other in ("ab", "ba", "ab"):
            words = ["--nnodes=2", f"--rdzv-endpoint=127.0.0.1:{free_port()}", JOB, "api"]
            start = functools.partial(launcher.start, ELAUNCH_TOKEN="t")
            follower = start(f"run.dir={other}/run", "--node-rank=1", *words)
            follower.until(lambda: "waiting for the head" in follower.output)  # noqa: B023
            takes_steps(head := start(f"run.dir={head_mount}/run", "--node-rank=0", *words))
            head.process.send_signal(signal.SIGTERM)
            for each in (head, follower):
                assert "damaged" not in each.finish(75).output
        steps = [each["step"] for each in head.notes("step") if each["rank"] == 0]
        assert is_unbroken(steps)
        assert len(jsonl.segments(server / "run")) == 3


def test_the_other_ranks_are_ended_while_the_kernel_still_tears_down_a_dead_one(launcher, mount):
    script = launcher.folder / "holds_a_file.py"
    script.write_text(
        "import os, pathlib, time\n"
        "rank, is_first = os.environ['RANK'], os.environ['TORCHELASTIC_RESTART_COUNT'] == '0'\n"
        "if is_first:\n"
        "    held = open('nfs/held', 'w') if rank == '0' else None\n"
        "    pathlib.Path(f'{rank}.pid').symlink_to(str(os.getpid()))\n"
        "    time.sleep(600)\n"
    )
    run = launcher.start("--nproc-per-node=2", "--max-restarts=1", script)
    links = [launcher.folder / f"{rank}.pid" for rank in range(2)]
    run.until(lambda: all(link.is_symlink() for link in links))
    dead, other = (psutil.Process(int(os.readlink(link))) for link in links)
    with mount.stalled():  # Closing the file now blocks the exit.
        dead.kill()
        run.until(lambda: not other.is_running())
        assert dead.is_running()
    assert run.finish().blame() == [("crash", [0], None)]
