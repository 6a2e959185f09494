"""A rank's environment, the processes left when a run ends, and isolation between runs."""

import ipaddress
import os
import re
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from harness import ELAUNCH, WORKLOADS, Launcher, elaunch, environment, notes, wait_for, workload


def test_a_rank_gets_torchruns_environment_and_its_arguments_untouched(tmp_path):
    arguments = ["lr=0.1", "--help", "-c", "a b", "", "${oc.env:HOME}", "[1,", "naïve", "--"]
    (tmp_path / "json.py").write_text("raise SystemExit('the launcher imported a file of mine')")
    long_temp = tmp_path / ("t" * 120)
    long_temp.mkdir()
    words = ("workers.per_node=2", "restart.max=3", workload("plain"), *arguments, "${local_rank}")
    done = elaunch(*words, cwd=tmp_path, RAY_ADDRESS="127.0.0.1:1", TMPDIR=long_temp)

    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.splitlines()) == ["out of rank 0", "out of rank 1"]
    ours = [line for line in done.stderr.splitlines() if not line.startswith("err of rank")]
    assert [line[0] for line in ours] == ["▶", " ", "✓"], "nothing from Ray"
    log = (tmp_path / "runs/plain/logs/attempt-0/rank-1.log").read_text()
    assert sorted(log.splitlines()) == ["err of rank 1", "out of rank 1"]

    start = next(start for start in notes(tmp_path, "start") if start["rank"] == 1)
    assert start["argv"] == [workload("plain"), *arguments, "1"]
    assert (start["cwd"], start["path"], start["name"]) == (
        str(tmp_path),
        str(WORKLOADS),
        "__main__",
    )
    assert not {"ray", "hydra", "torch", "jax", "numpy"} & set(start["modules"])
    own = environment(tmp_path, RAY_ADDRESS="127.0.0.1:1", TMPDIR=long_temp)
    assert own.items() <= start["env"].items()
    added = {name: value for name, value in start["env"].items() if name not in own}
    assert not [name for name in added if name.startswith(("RAY_", "ELAUNCH_", "CUDA_"))]
    expected = {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    expected |= {"GROUP_RANK": "0", "ROLE_RANK": "1", "TORCHELASTIC_MAX_RESTARTS": "3"}
    assert expected.items() <= added.items()


@pytest.mark.slow
def test_a_killed_launcher_leaves_nothing_and_the_same_command_resumes(launcher):
    words = ("workers.per_node=2", "checkpoint.every=4", workload("torch_job"), 12)
    first = launcher.start(*words, RANK_FAULTS="hang 0 9")
    first.until(lambda: first.notes("rank_fault") and first.status()["good_step"] == 8)
    ranks = [psutil.Process(rank["pid"]) for rank in first.status()["ranks"]]
    assert all(rank.children() for rank in ranks), "each has its DataLoader worker"
    node_dir = first.named("elaunch.supervisor.main")[0].cwd()

    second = launcher.start(*words).finish(2)
    assert f"another launcher (pid {first.process.pid}" in second.output

    first.process.kill()
    wait_for(lambda: not first.alive(), lambda: str(first.alive()))
    assert not os.path.exists(node_dir)
    assert first.status()["state"] == "dead"
    resumed = launcher.start(*words).finish()
    assert "resumed from step 8" in resumed.output
    assert (resumed.status()["step"], resumed.status()["attempt"]) == (12, 1)


def test_a_daemon_of_a_failed_attempt_is_dead_before_the_next_starts(launcher):
    run = launcher.start(
        "restart.max=1", workload("plain"), DAEMON=1, RANK_FAULTS="kill 0 start, wait 0 end"
    )
    run.until(lambda: len(run.notes("rank_fault")) == 2)
    old, new = (daemon["child"] for daemon in run.notes("daemon"))
    assert (psutil.pid_exists(old), psutil.pid_exists(new)) == (False, True)
    (run.folder / "notes/go").touch()
    run.finish()
    assert not psutil.pid_exists(new)


def test_a_killed_agent_or_fork_server_is_replaced(launcher):
    rank_faults = "hang 0 start, hang 0 start"
    run = launcher.start("restart.max=2", workload("plain"), RANK_FAULTS=rank_faults)
    for fired, victim in enumerate(["ray::AgentActor", "elaunch.forkserver.server"], start=1):
        run.until(lambda fired=fired: len(run.notes("rank_fault")) == fired)
        run.named(victim)[0].kill()
    assert run.finish().blame() == [("node-lost", [0], None)] * 2
    assert not run.alive()


@pytest.mark.parametrize(
    "victim", ["elaunch.supervisor.main", pytest.param("raylet/raylet ", marks=pytest.mark.slow)]
)
def test_the_launcher_outlives_its_supervisor_or_its_ray(launcher, victim):
    run = launcher.start(workload("plain"), RANK_FAULTS="hang 0 start")
    run.until(lambda: run.notes("rank_fault"))
    run.named(victim)[0].send_signal(signal.SIGKILL)
    assert "run the same command" in run.finish(1).output
    assert run.status()["state"] == "failed"
    assert not run.alive()


@pytest.mark.drill
def test_four_jobs_share_a_machine_and_one_ending_leaves_the_others_alone(tmp_path):
    (tmp_path / "meet.py").write_text(
        f"import sys; sys.path.append({str(WORKLOADS)!r})\n"
        "import os, socket, script\n"
        "with socket.create_server(('127.0.0.1', int(os.environ['MASTER_PORT']))):\n"
        "    script.rank_fault('start')\n"
    )
    with (
        Launcher(tmp_path / "a") as a,
        Launcher(tmp_path / "b") as b,
        Launcher(tmp_path / "c") as c,
        Launcher(tmp_path / "d") as d,
    ):
        runs = [each.start("../meet.py", RANK_FAULTS="wait 0 start") for each in (a, b, c, d)]
        for run in runs:
            run.until(lambda run=run: run.notes("rank_fault"))
        for run in runs:
            (run.folder / "notes/go").touch()
            assert run.finish().blame() == []


def test_everything_listens_on_loopback_and_ray_wants_its_token(launcher):
    run = launcher.start("workers.per_node=2", workload("torch_job"), 3, RANK_FAULTS="wait 0 1")
    run.until(lambda: run.notes("rank_fault"))
    listening = {
        (name, socket.laddr)
        for name, sockets in run.for_each(lambda it: (it.name(), it.net_connections())).values()
        for socket in sockets
        if socket.status == psutil.CONN_LISTEN
    }
    for name, address in listening:
        ip = ipaddress.ip_address(address.ip)
        assert (getattr(ip, "ipv4_mapped", None) or ip).is_loopback, (name, address)

    (port,) = {address.port for name, address in listening if name == "gcs_server"}
    token = run.named("elaunch.supervisor.main")[0].environ()["RAY_AUTH_TOKEN"]
    ask = f"import ray; ray._raylet.GcsClient(address='127.0.0.1:{port}').get_all_node_info()"

    def call(token):
        env = environment(run.folder, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=token, HOME=run.folder)
        env["RAY_py_gcs_connect_timeout_s"] = "2"
        return subprocess.run(
            [sys.executable, "-c", ask], env=env, capture_output=True, timeout=120
        )

    assert call(token).returncode == 0
    refused = call("0" * 64)
    assert refused.returncode != 0
    assert b"uthenticat" in refused.stderr + refused.stdout


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_nothing_is_sent_off_the_host(launcher):
    trace = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-o",
        "calls.txt",
        "-e",
        "trace=connect,sendto,sendmsg",
    ]
    launcher.run([*trace, ELAUNCH, workload("plain")]).finish()
    calls = (launcher.folder / "calls.txt").read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', calls))
    assert addresses
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
