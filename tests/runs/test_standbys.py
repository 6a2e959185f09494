"""A standby runs the next attempt's set-up early, changes no bit, and harms nothing."""

import json
import os
import signal

import psutil
import pytest

from harness import WORKLOADS, Launcher, elaunch, free_port, is_alive, workload

READY, STANDBY = "a standby is ready", ("restart.standby=true", "workers.per_node=2")


def start(launcher, set_up="", *settings, **env):
    (launcher.folder / "set_up.py").write_text(f"import os, sys, time\n{set_up}\n")
    return launcher.start(*STANDBY, *settings, workload("standby_job"), **env)


def await_ready(run, times=1):
    run.until(lambda: run.output.count(READY) >= times)


def await_attempt(run, attempt):
    return run.until(lambda: [it for it in run.notes("step") if it["attempt"] == attempt])


def kill_a_rank(run):
    step = run.notes("step")[-1]
    os.kill(step["pid"], signal.SIGKILL)
    return await_attempt(run, step["attempt"] + 1)[0]


def pids_of(run, attempt):
    return [it["pid"] for it in run.notes("set up") if it["attempt"] == attempt]


def end(run):
    (run.folder / "notes/end").touch()
    assert not run.finish().alive()
    return run.status()


def digests(run):
    return sorted((each["rank"], each["digest"]) for each in run.notes("end"))


def require_bits_of_a_calm_run(run, style):
    with Launcher(run.folder / "calm") as other:
        words, steps = ("workers.per_node=2", workload("standby_job")), run.notes("end")[0]["step"]
        assert digests(run) == digests(other.start(*words, STEPS=steps, STYLE=style).finish())


@pytest.mark.parametrize(
    "style",
    [
        pytest.param("warm-up", marks=[pytest.mark.slow, pytest.mark.core]),
        pytest.param("warm-up compile fsdp", marks=pytest.mark.drill),
    ],
)
def test_a_kill_and_a_restart_promote_standbys_and_change_no_bit(launcher, style):
    run = start(launcher, STYLE=style)
    await_ready(run)
    waiting = pids_of(run, 1)
    assert "set-up of attempt 1" not in run.output
    assert not (run.folder / "run/logs/attempt-1").exists()
    assert run.status()["standby"]["state"] == "ready"
    assert kill_a_rank(run)["pid"] in waiting
    await_ready(run, times=2)
    waiting = pids_of(run, 2)
    assert elaunch("restart", "run", cwd=run.folder).returncode == 0
    assert await_attempt(run, 2)[0]["pid"] in waiting

    status = end(run)
    assert (status["standby"]["promotions"], len(status["incidents"])) == (2, 1)
    assert len(run.notes("warm-up")) >= 4
    assert "set-up of attempt 1" in (run.folder / "run/logs/attempt-1/rank-0.log").read_text()
    first, *_ = run.notes("restored")
    assert {(*it["policies"], it["oom"]) for it in run.notes("restored")} == {
        (os.SCHED_OTHER, first["oom"])
    }
    assert {(*it["policies"], it["oom"]) for it in run.notes("set up") if it["attempt"]} == {
        (os.SCHED_BATCH, 1000)
    }
    require_bits_of_a_calm_run(run, style)


def test_a_standby_that_is_stale_fails_or_would_truncate_is_dropped_at_no_cost(launcher):
    run = start(launcher)
    await_ready(run)
    stale = [*map(psutil.Process, pids_of(run, 1))]
    (run.folder / "steps.txt").write_text("kept")
    (run.folder / "set_up.py").write_text("\n\nif attempt == 1: open('steps.txt', 'w')")
    run.until(lambda: "steps.txt, at set_up.py:3" in run.output)
    assert "set_up.py has changed" in run.output
    assert (run.folder / "steps.txt").read_text() == "kept"
    assert not any(map(is_alive, stale))

    (run.folder / "set_up.py").write_text("if (attempt, rank) == (2, 1): print('so far'); 1 / 0")
    kill_a_rank(run)
    run.until(lambda: "its rank 1 raised ZeroDivisionError" in run.output)
    log = run.folder / "run/logs/standby/rank-1.log"
    run.until(lambda: log.exists() and "ZeroDivisionError" in log.read_text())
    assert "so far" in log.read_text()
    status = end(run)
    assert (status["attempt"], status["standby"]["promotions"]) == (1, 0)


def test_code_that_changes_just_before_a_failure_is_loaded(launcher):
    run = start(launcher)
    await_ready(run)
    (run.folder / "set_up.py").write_text("note('new code')")
    pid = kill_a_rank(run)["pid"]
    assert pid in {each["pid"] for each in run.notes("new code")}
    assert len(end(run)["incidents"]) == 1


@pytest.mark.drill
def test_a_standby_that_hangs_is_dropped_with_all_that_it_started(launcher):
    daemon = "os.system('setsid sleep 1000 & echo $! > daemon'); note('hang'); time.sleep(1000)"
    run = start(launcher, f"if (attempt, rank) == (1, 0): {daemon}")
    run.until(lambda: run.notes("hang"))
    orphan = psutil.Process(int((run.folder / "daemon").read_text()))
    run.until(lambda: "no standby is waiting: its set-up hung" in run.output)
    run.until(lambda: not is_alive(orphan))
    log = run.folder / "run/logs/standby/rank-0.log"
    run.until(lambda: log.exists() and "set_up.py:2" in log.read_text())
    assert end(run)["attempt"] == 0


@pytest.mark.drill
def test_a_standbys_daemon_outlives_the_attempt_before_it_but_not_its_own(launcher):
    run = start(launcher, "rank or os.system(f'setsid sleep 1000 & echo $! > daemon-{attempt}')")
    await_ready(run)
    old, new = (psutil.Process(int((run.folder / f"daemon-{n}").read_text())) for n in (0, 1))
    kill_a_rank(run)
    assert (is_alive(old), is_alive(new)) == (False, True)
    kill_a_rank(run)
    assert not is_alive(new)
    end(run)


@pytest.mark.drill
def test_a_warmed_up_standby_gives_way_if_there_is_nothing_to_restore(launcher):
    run = start(launcher, "", "snapshot.memory=0", "restart.max=1", STYLE="warm-up")
    await_ready(run)
    os.kill(run.notes("step")[-1]["pid"], signal.SIGKILL)
    assert await_attempt(run, 2)[0]["step"] == 0
    assert len(end(run)["incidents"]) == 1
    require_bits_of_a_calm_run(run, "")


@pytest.mark.drill
def test_a_standby_is_the_first_to_go_when_memory_runs_short(launcher):
    run = start(launcher, "if attempt: sys.ballast = b'1' * (700 << 20)", "memory.limit=1500MiB")
    run.until(lambda: "no standby is waiting: only" in run.output)
    assert run.status()["snapshots"]["mode"] == "memory"
    assert end(run)["attempt"] == 0


@pytest.mark.drill
def test_a_standby_never_joins_the_running_job_at_a_fixed_port(launcher, tmp_path):
    script = tmp_path / "fixed.py"
    script.write_text(
        f"import os, runpy, sys; sys.path.append({str(WORKLOADS)!r})\n"
        f"os.environ['MASTER_PORT'] = '{free_port()}'\n"
        f"runpy.run_path({workload('standby_job')!r})\n"
    )
    run = launcher.start(*STANDBY, script)
    run.until(lambda: "its ranks would meet at" in run.output)
    assert end(run)["attempt"] == 0


@pytest.mark.slow
def test_a_jax_standby_compiles_with_donated_buffers_and_changes_no_bit(launcher, tmp_path):
    run = launcher.start(*STANDBY, workload("jax_job"), 30, RANK_FAULTS="wait 1 10, kill 1 12")
    await_ready(run)
    (tmp_path / "notes/go").touch()
    assert run.finish().status()["standby"]["promotions"] == 1
    with Launcher(tmp_path / "calm") as other:
        calm = other.start("workers.per_node=2", workload("jax_job"), 30).finish()
    assert digests(run) == digests(calm)
    compiled = (
        {it["times"] > 0 for it in each.notes("compiled in the loop")} for each in (run, calm)
    )
    assert [*compiled] == [{False}, {True}]


@pytest.mark.drill
@pytest.mark.parametrize("framework", ["trainer", "lightning"])
@pytest.mark.parametrize("is_automatic", [False, True])
def test_a_standby_waits_under_a_callback(launcher, tmp_path, framework, is_automatic):
    options = json.dumps({"callback": not is_automatic})
    words = (f"adapters.auto={is_automatic}", workload("framework_jobs"), framework, options)
    run = launcher.start(*STANDBY, *words, RANK_FAULTS="wait 1 3, kill 1 5")
    await_ready(run)
    (tmp_path / "notes/go").touch()
    assert run.finish().status()["standby"]["promotions"] == 1
    with Launcher(tmp_path / "calm") as other:
        assert digests(run) == digests(other.start("workers.per_node=2", *words).finish())


@pytest.mark.drill
def test_a_long_set_up_gets_the_offer_of_a_standby(launcher):
    (launcher.folder / "set_up.py").write_text("import time; time.sleep(3)")
    run = launcher.start(workload("standby_job"))
    run.until(lambda: len(run.notes("step")) > 150)
    kill_a_rank(run)
    assert end(run)["standby"]["would_have_saved"] >= 3
    elaunch("report", "run", cwd=run.folder)
    texts = [elaunch(command, "run", cwd=run.folder).stdout for command in ("status", "why")]
    for text in (*texts, (run.folder / "run/report.html").read_text()):
        assert "restart.standby=true would have saved" in text


@pytest.mark.drill
@pytest.mark.timeout(3600)
def test_three_hundred_promotions_leak_nothing(launcher):
    run, samples = start(launcher, "", "restart.max=1000", STYLE="warm-up"), {}
    for number in range(1, 301):
        await_ready(run, times=number)
        if number in (50, 300):
            helpers = ("ray::AgentActor", "elaunch.supervisor.main", "elaunch.forkserver.server")
            found = [run.named(name)[0] for name in helpers]
            samples[number] = [(it.memory_info().rss >> 20, it.num_fds()) for it in found]
            print(number, samples[number], [it.num_threads() for it in found], len(run.alive()))
        kill_a_rank(run)
    for (memory, files), (then, had) in zip(samples[300], samples[50], strict=True):
        assert (memory - then < 16, files - had < 8) == (True, True)
    assert len(run.alive()) < 24
    assert end(run)["standby"]["promotions"] == 300
    require_bits_of_a_calm_run(run, "")
