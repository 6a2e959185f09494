"""Real runs that log to a real MLflow server and to wandb in its offline mode."""

import os
import re
import shutil
import signal

import pytest
from tracker_servers import QUIET, mlflow_server, offline_runs, proxy_to, wandb_stand_in

from harness import ROOT, WORKLOADS, elaunch, wait_for, workload

SCRIPT = workload("tracked_job")
PASSWORD = "correct-horse"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with mlflow_server(tmp_path_factory.mktemp("mlflow")) as started:
        yield started


@pytest.fixture
def env(tmp_path):
    """Each test has its own experiment, and wandb writes nothing to the user's folders."""
    folders = {f"WANDB_{it}_DIR": tmp_path / "home" for it in ("CONFIG", "CACHE", "DATA")}
    return QUIET | folders | {"WANDB_MODE": "offline", "MLFLOW_EXPERIMENT_NAME": tmp_path.name}


def kept(last):
    return [(step, step) for step in range(1, last + 1)]


def test_wandb_has_only_the_steps_that_a_rollback_kept(launcher, env):
    words = ["monitor.wandb=team/demo", "checkpoint.every=3", "snapshot.memory=0", SCRIPT]
    run = launcher.start(*words, STEPS=7, POISON=4, WANDB_RUN_ID="for-the-script", **env).finish()
    status = run.status()
    ((name, logged),) = offline_runs(launcher.folder / "run").items()
    assert (name, logged.name) == (f"elaunch-{status['run_id']}", "team/demo/tracked_job")
    assert (logged.curves["loss"], logged.curves["top@1"]) == (kept(7), [(3, 0.5)])
    assert logged.curves["live/loss"][-1] == (7, 7)
    assert logged.curves["elaunch/incidents"][-1] == (7, 1)
    assert logged.facts["elaunch/incident/0"].startswith(status["incidents"][0]["kind"])
    assert (logged.state, logged.facts["elaunch/state"]) == (0, "finished")
    assert (logged.settings["snapshot.memory"], status["warnings"]) == (0, [])
    assert "wandb:" not in run.output
    assert wait_for(lambda: not run.alive())


@pytest.mark.slow
@pytest.mark.xdist_group("mlflow")
def test_each_branch_of_a_rewound_run_is_a_run_with_its_whole_curve(launcher, server, env):
    def rewind(step):
        done = elaunch("rewind", "run", f"--to={step}", cwd=launcher.folder)
        assert done.returncode == 0, done.stderr

    words = [f"monitor.mlflow=http://127.0.0.1:{server.port}", "monitor.wandb=demo"]
    words += ["checkpoint.every=2", "checkpoint.keep=9", SCRIPT]
    run = launcher.start(*words, STEPS=8, RANK_FAULTS="hang 0 6", **env)
    run.until(lambda: run.notes("rank_fault") and run.status()["good_step"] == 6)
    rewind(2)
    run.finish()
    rewind(4)
    run = launcher.start(*words, STEPS=6, **env).finish()

    in_wandb = offline_runs(launcher.folder / "run").values()
    for runs in (server.runs(env["MLFLOW_EXPERIMENT_NAME"]), in_wandb):
        old, first, second = sorted(runs, key=lambda it: it.name)
        assert second.name.endswith("tracked_job (branch 2)")
        assert [it.curves["loss"] for it in (old, first, second)] == [kept(6), kept(8), kept(6)]
        assert "branch 1 goes on" in old.facts["elaunch/reason"]
        assert second.facts["elaunch/rewind/2"].startswith("rewound to step 4")
    assert run.status()["warnings"] == []


@pytest.mark.slow
@pytest.mark.xdist_group("mlflow")
def test_one_run_lasts_through_an_outage_a_killed_launcher_and_a_new_pod(launcher, server, env):
    def logged():
        (run,) = server.runs(env["MLFLOW_EXPERIMENT_NAME"])
        return run

    def is_mirrored(text):
        return any(text in it.read_text() for it in folder.glob("store/journal/*.history.*.jsonl"))

    folder = launcher.folder
    with proxy_to(server.port) as proxy:
        uri = f"http://me:{PASSWORD}@127.0.0.1:{proxy.port}"
        words = [f"monitor.mlflow={uri}", "monitor.wandb=demo", "checkpoint.every=3"]
        words += [f"checkpoint.url={folder / 'store'}", "timeouts.on_expiry=warn"]
        env |= {"STEPS": 10, "WANDB_DIR": folder}

        # Training goes on without the server, which gets the stored steps when it is back.
        proxy.mode, env["RANK_FAULTS"] = "down", "kill 0 2, wait 0 4, hang 0 8"
        first = launcher.start(*words, SCRIPT, **env)
        first.until(lambda: len(first.notes("rank_fault")) == 2 and "cannot log" in first.output)
        proxy.mode = "up"
        first.until(lambda: "MLflow run" in first.output and logged().curves["live/loss"])
        first.until(lambda: logged().curves["loss"] == kept(3))
        assert (logged().curves["live/loss"][-1], logged().state) == ((4, 4), "RUNNING")

        # The launcher dies with steps that the server never got.
        proxy.mode = "down"
        (folder / "notes/go").touch()
        first.until(lambda: len(first.notes("rank_fault")) == 3)
        first.until(lambda: is_mirrored('"step":8') and first.status()["good_step"] == 6)
        first.process.kill()
        wait_for(lambda: not first.alive())
        assert first.output.count("cannot log") == 1
        assert [it.facts["elaunch/state"] for it in offline_runs(folder).values()] == ["dead"]

        shutil.rmtree(folder / "run")
        proxy.mode = "up"
        second = launcher.start(*words, "restart.max=7", SCRIPT, **env).finish()

    (in_wandb,) = offline_runs(folder).values()
    for run in (logged(), in_wandb):
        assert run.curves["loss"] == kept(10)
        assert run.facts["elaunch/state"] == "finished"
        assert "SIGKILL" in run.facts["elaunch/incident/0"]
    assert (logged().state, logged().curves["top_1"]) == ("FINISHED", [(3, 0.5)])
    assert logged().facts["elaunch/changed/restart.max"] == "7"
    assert "monitor." not in second.output
    written = [it for it in folder.rglob("*") if it.is_file()]
    assert [it for it in written if PASSWORD.encode() in it.read_bytes()] == []
    assert PASSWORD not in repr(logged())


@pytest.mark.slow
@pytest.mark.xdist_group("mlflow")
def test_each_end_is_recorded_and_a_hung_server_does_not_hold_the_exit(launcher, server, env):
    def states():
        return [run.state for run in server.runs(env["MLFLOW_EXPERIMENT_NAME"])]

    with proxy_to(server.port) as proxy:
        words = [f"monitor.mlflow=http://127.0.0.1:{proxy.port}", "restart.max=0"]
        run = launcher.start(*words, SCRIPT, STEPS=10**6, **env)
        run.until(lambda: "MLflow run" in run.output and run.status()["step"])
        run.process.send_signal(signal.SIGINT)
        run.finish(130)
        assert states() == ["KILLED"]

        words.append("run.resume=never")
        launcher.start(*words, SCRIPT, STEPS=3, RANK_FAULTS="raise 0 1", **env).finish(1)
        assert states() == ["KILLED", "FAILED"]

        proxy.mode = "hung"
        run = launcher.start(*words, SCRIPT, STEPS=2, **env).finish()
        assert run.output.count("monitor.mlflow") == 1
        assert "cannot log: the server does not answer" in run.output


@pytest.mark.slow
def test_wandb_online_resumes_from_what_the_server_has(launcher, env):
    words = ["monitor.wandb=demo", "checkpoint.every=2", "timeouts.on_expiry=warn", SCRIPT]
    with wandb_stand_in() as server:
        env |= {"WANDB_MODE": "online", "WANDB_API_KEY": "0" * 40, "HOME": launcher.folder}
        env["WANDB_BASE_URL"] = f"http://127.0.0.1:{server.server_port}"
        launcher.start(*words, STEPS=2, **env).finish()

        run = launcher.start(*words, STEPS=5, RANK_FAULTS="wait 0 2, hang 0 4", **env)
        run.until(lambda: "logging to" in run.output)
        server.is_down = True
        (launcher.folder / "notes/go").touch()
        run.until(lambda: "cannot log: the server answers 503" in run.output)
        run.process.kill()
        wait_for(lambda: not run.alive())

        server.is_down = False
        launcher.start(*words, STEPS=5, **env).finish()
    assert [(row["elaunch/step"], row["loss"]) for row in server.rows if "loss" in row] == kept(5)
    assert (len(server.ids), server.exit_codes) == (1, [0, 0])


@pytest.mark.slow
@pytest.mark.xdist_group("mlflow")
def test_the_manuals_own_calls_keep_one_run(launcher, server, env):
    (script,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/trackers.md").read_text(), re.S)
    script = script.replace("    job.commit", "    rank_fault(step)\n    job.commit")
    (launcher.folder / "train.py").write_text(f"from script import rank_fault\n{script}")
    shutil.copy(workload("script"), launcher.folder)
    env |= {"MLFLOW_TRACKING_URI": server.uri, "RANK_FAULTS": "kill 0 12"}
    status = launcher.start("train.py", **env).finish().status()
    (in_mlflow,) = server.runs(env["MLFLOW_EXPERIMENT_NAME"])
    ((name, in_wandb),) = offline_runs(launcher.folder).items()
    assert (name, in_mlflow.state, status["attempt"]) == (status["run_id"], "FINISHED", 1)
    assert {step for step, _ in in_mlflow.curves["loss"]} == set(range(1, 21))
    assert in_wandb.curves["loss"][-1][0] == 20


@pytest.mark.slow
@pytest.mark.xdist_group("mlflow")
def test_the_frameworks_loggers_keep_one_run_for_each_training(launcher, server, env):
    env |= {"MLFLOW_TRACKING_URI": server.uri, "RANK_FAULTS": "kill 0 end"}
    env["PYTHONPATH"] = os.pathsep.join([str(WORKLOADS), os.environ.get("PYTHONPATH", "")])
    words = [
        f"monitor.mlflow={server.uri}",
        "monitor.wandb=demo",
        workload("programs/with_loggers"),
    ]
    run = launcher.start("checkpoint.every=1", "adapters.auto=true", *words, **env).finish()
    status = run.status()
    name, in_wandb = status["run_id"], offline_runs(launcher.folder)
    assert (status["attempt"], "was opened before" in run.output) == (1, False)
    assert in_wandb.keys() == {f"elaunch-{name}", name, f"{name}-2", "mine"}
    assert in_wandb[name].curves["train/loss"][-1][0] == 4
    runs = server.runs(env["MLFLOW_EXPERIMENT_NAME"])
    trainings = {it.facts.get("elaunch/training"): it for it in runs}
    assert trainings.keys() == {None, name, f"{name}-2", f"{name}-3"}
    assert [it.state for it in runs] == ["FINISHED"] * 4
    assert {step for step, _ in trainings[f"{name}-2"].curves["loss"]} == {0, 1}
    steps = [step for step, _ in trainings[None].curves["loss"]]
    assert (steps, steps[-1]) == (sorted(set(steps)), 4)
    assert "Changing param values" not in run.output
    assert "cannot take back" not in run.output
