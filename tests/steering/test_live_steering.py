"""Steering real runs from the command line and from Python."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import elaunch
from elaunch.checkpoint.storage import open_folder
from elaunch.journal import rewinds
from elaunch.protocol.steering import Rewind
from harness import WORKLOADS, free_port, workload
from harness import elaunch as command
from seaweed import Server

EDITABLE = """
import time, torch, elaunch, tuning
from script import note
job = elaunch.init("torch")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=tuning.RATE)
state = job.restore({"model": model, "optimizer": optimizer})
for step in job.steps(None):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    time.sleep(0.02)
    note("step", step=step, rate=optimizer.param_groups[0]["lr"])
    job.commit(state)
"""


def steps(run):
    return [note["step"] for note in run.notes("step") if note["rank"] == 0]


def tell(run, *words, code=0, **env):
    done = command(*words, cwd=run.folder, **env)
    assert done.returncode == code, done.stderr + run.output
    assert "Traceback" not in done.stderr
    return done.stderr if code else done.stdout


def test_a_run_is_saved_rewound_restarted_and_stopped(launcher):
    words = ("workers.per_node=2", "restart.max=0", "checkpoint.every=99999")
    run, folder = launcher.start(*words, workload("counter_job"), 0), launcher.folder / "run"
    run.until(lambda: len(steps(run)) > 3)
    assert [(it["name"], it["state"]) for it in json.loads(tell(run, "list", ".", "--json"))] == [
        ("counter_job", "running")
    ]
    reached = len(steps(run))
    first, second = (elaunch.save_run(folder)["step"] for _ in range(2))
    assert reached <= first < second == elaunch.load(folder / "checkpoints")["count"][0]
    assert f"{first}, {second}" in tell(run, "rewind", "run", "--to", first + 10**6, code=2)

    skipped = range(first + 2, first + 5)
    assert elaunch.rewind_run(folder, first, [skipped])["step"] == first
    assert elaunch.load(folder / "checkpoints/set-aside/rewind-1")["count"][0] == second
    run.until(lambda: steps(run).count(first + 5) == 2 or first + 5 == steps(run)[-1])
    assert "0 steps lost\nthe code is the same" in tell(run, "restart", "run")
    last = json.loads(tell(run, "stop", "run", "--json"))["step"]

    status, done = run.finish(130).status(), steps(run)
    assert (status["state"], status["good_step"]) == ("interrupted", last)
    again = done[done.index(first, first + 1) :]
    assert again == [step for step in range(first, last) if step not in skipped]
    assert elaunch.load(folder / "checkpoints")["count"][0] == last - len(skipped)
    assert (status["attempt"], status["incidents"]) == (2, [])
    assert not [*folder.glob("requests/*")]
    tell(run, "report", "run", "--output=page.html")
    page = (launcher.folder / "page.html").read_text()
    assert f"branch 1: rewound to step {first}" in page
    assert f"{second} (set aside)" in page


@pytest.mark.slow
def test_a_restart_moves_onto_edited_code_and_survives_a_bad_edit(launcher):
    tuning = launcher.folder / "tuning.py"
    tuning.write_text("RATE = 0.5")
    (launcher.folder / "train.py").write_text(EDITABLE)
    shutil.copy(WORKLOADS / "script.py", launcher.folder)
    run = launcher.start("workers.per_node=2", "train.py")
    run.until(lambda: steps(run) and "tuning.py" in run.status()["code"]["files"])

    tuning.write_text("RATE = = 0.25")
    assert "tuning.py does not compile" in tell(run, "restart", "run", code=2)
    tuning.write_text("RATE = 0.25")
    assert "attempt 1 runs other code than the one before: tuning.py" in tell(run, "restart", "run")
    assert run.notes("step")[-1]["rate"] == 0.25
    assert "tuning.py changed" in tell(run, "status", "run")

    tuning.write_text("RATE = missing")
    assert "NameError" in tell(run, "restart", "run", code=1)
    run.finish(1)
    tuning.write_text("RATE = 1 / 4  # mended")
    run, before = launcher.start("workers.per_node=2", "train.py"), len(steps(run))
    run.until(lambda: len(steps(run)) > before and "runs other code" in run.output)
    assert (done := steps(run)) == list(range(len(done)))

    # The new rate is in no checkpoint yet when the launcher dies.
    tuning.write_text("RATE = 0.125")
    tell(run, "restart", "run")
    run.kill_all()
    run, before = launcher.start("workers.per_node=2", "train.py"), len(steps(run))
    run.until(lambda: len(steps(run)) > before)
    assert run.notes("step")[-1]["rate"] == 0.125


@pytest.mark.slow
def test_a_step_that_a_rewind_waits_for_is_not_pruned(launcher):
    words = (
        "checkpoint.every=2",
        "checkpoint.keep=1",
        "snapshot.memory=0",
        workload("counter_job"),
        0,
    )
    run, folder = launcher.start(*words, RANK_FAULTS="wait 0 3"), launcher.folder / "run"
    run.until(lambda: run.notes("rank_fault") and run.status()["good_step"] == 2)
    (supervisor,) = run.named("elaunch.supervisor.main")
    supervisor.suspend()  # The rank goes on to store later steps, and is not told to stop.
    with ThreadPoolExecutor() as pool:
        rewound = pool.submit(elaunch.rewind_run, folder, 2)
        run.until(lambda: [*folder.glob("checkpoints/step-00000002/reserved-*")])
        (launcher.folder / "notes/go").touch()
        run.until(lambda: max(steps(run)) > 8)
        supervisor.resume()
        assert rewound.result()["step"] == 2
    run.until(lambda: not (folder / "checkpoints/step-00000002").exists())


@pytest.mark.slow
def test_a_rewind_is_made_although_the_launcher_dies_during_it(launcher):
    words = ("checkpoint.every=2", workload("counter_job"), 0)
    run, folder = launcher.start(*words, RANK_FAULTS="wait 0 5"), launcher.folder / "run"
    run.until(lambda: run.notes("rank_fault") and run.status()["good_step"] == 4)
    run.named("elaunch.supervisor.main")[0].suspend()
    with ThreadPoolExecutor() as pool:
        rewound = pool.submit(elaunch.rewind_run, folder, 2, 3)
        run.until(lambda: [*folder.glob("checkpoints/*/reserved-*")])
        run.kill_all()
        assert "run the same command" in rewound.result()["message"]
    assert (run.status()["good_step"], run.status()["skipped"]) == (2, [3])


@pytest.mark.slow
def test_a_script_without_the_api_can_only_be_stopped(launcher):
    script = "import torch, time\np = torch.nn.Parameter(torch.ones(1))\no = torch.optim.SGD([p])\n"
    (launcher.folder / "loop.py").write_text(
        f"{script}print('up')\nwhile 1: o.step(); time.sleep(.01)"
    )
    run = launcher.start("run.stop_code=0", "loop.py")
    run.until(lambda: "up\n" in run.output)
    for words in (["save"], ["restart"], ["rewind", "--to=0"]):
        assert "needs a script that uses elaunch.init" in tell(run, *words, "run", code=2)
    assert run.status()["attempt"] == 0
    tell(run, "stop", "run")
    assert run.finish(0).status()["state"] == "interrupted"


@pytest.mark.slow
def test_a_request_that_is_not_taken_is_withdrawn_and_a_hung_run_stops_now(launcher):
    run = launcher.start(workload("counter_job"), 0, RANK_FAULTS="hang 0 3")
    run.until(lambda: run.notes("rank_fault"))
    run.process.send_signal(signal.SIGSTOP)
    assert "was withdrawn" in tell(run, "stop", "run", "--timeout=0.5", code=2)
    run.process.send_signal(signal.SIGCONT)
    assert "but goes on" in tell(run, "save", "run", "--timeout=5", code=1)
    assert "stopping" not in run.output
    tell(run, "stop", "run", "--now")
    run.finish(130)


@pytest.mark.slow
def test_the_next_launch_completes_a_rewind_that_was_killed(launcher):
    words = ("checkpoint.every=4", workload("counter_job"), 12)
    run_id = launcher.start(*words).finish().status()["run_id"]
    root = launcher.folder / "run/checkpoints"
    rewinds.begin(open_folder(root), run_id, Rewind(4, frozenset({6})))

    run = launcher.start(*words).finish()
    assert steps(run)[12:] == [4, 5, 7, 8, 9, 10, 11]
    assert [elaunch.load(it)["count"][0] for it in (root, root / "set-aside/rewind-1")] == [11, 12]
    status = run.status()
    assert (status["run_id"], status["skipped"], status["warnings"]) == (run_id, [6], [])
    assert "rewound to step 4" in run.output


@pytest.mark.drill
def test_a_job_of_two_nodes_is_steered_through_its_bucket(launcher, tmp_path_factory):
    def start():
        words = ["--nnodes=2", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "nodes.silence=60s"]
        words += [f"checkpoint.url={url}", "checkpoint.every=99999", "checkpoint.keep=9"]
        return [
            launcher.start(*words, f"--node-rank={n}", workload("counter_job"), 0, **env)
            for n in (0, 1)
        ]

    def steer(*words):
        return json.loads(tell(head, *words, url, "--json", **env))

    server, url = Server(tmp_path_factory.mktemp("seaweed")), "s3://bucket/runs/one"
    env = server.variables | {"ELAUNCH_TOKEN": "token", "ELAUNCH_SCHEDULER_JOB": "job 1"}
    server.start()
    try:
        head, other = start()
        head.until(lambda: len(steps(head)) > 3)
        first = steer("save")["step"]
        with ThreadPoolExecutor() as pool:
            second, _ = (it["step"] for it in pool.map(steer, ("save", "restart")))
        assert (done := steps(head)) == list(range(len(done)))
        assert steer("rewind", f"--to={second}")["step"] == second
        steer("stop")
        assert head.finish(130).status()["incidents"] == []
        other.finish(130)

        # A new pod has no run folder, and learns from the bucket what has happened.
        shutil.rmtree(launcher.folder / "run")
        steer("rewind", f"--to={first}", f"--skip={first + 1}")
        (listed,) = json.loads(tell(head, "list", "s3://bucket/runs", "--json", **env))
        assert (listed["path"], listed["state"], listed["step"]) == (url, "interrupted", first)
        for node in start():
            assert "has ended job 1" in node.finish(130).output
        env["ELAUNCH_SCHEDULER_JOB"], before = "job 2", len(steps(head))
        head, other = start()
        head.until(lambda: len(steps(head)) > before + 2)
        assert steps(head)[before : before + 2] == [first, first + 2]
        assert [it["step"] for it in head.status()["rewinds"]] == [second, first]
    finally:
        server.stop()
