"""The same command lines under the real torchrun and under elaunch."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness import ELAUNCH, PATIENCE, WORKLOADS, environment, notes, workload

TORCHRUN = str(Path(sys.executable).with_name("torchrun"))
ARGUMENTS = ["lr=0.1", "--help", "-m", "a b", "", "${local_rank}", "x${local_rank}y", "naïve"]
# docs/torchrun.md gives the reasons.
OWN_VALUES = {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_ERROR_FILE"}
OWN_VALUES |= {"TORCHELASTIC_USE_AGENT_STORE", "TORCHELASTIC_SIGNALS_TO_HANDLE"}
ADDED = {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "JAX_COORDINATOR_ADDRESS"}
ADDED |= {"JAX_COMPILATION_CACHE_DIR", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"}
FRUIT = re.compile(r"apple|pear|plum")


def outcome(program, folder, flags, target, env):
    """What each rank saw, and where each of its lines went."""
    logs, noted = folder / "logs", folder / "notes/notes.jsonl"
    done = subprocess.run(
        [program, *flags.split(), *target, *ARGUMENTS],
        cwd=folder,
        env=environment(folder, PYTHONPATH=WORKLOADS, PYTHONUNBUFFERED="", **env),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stderr
    seen = sorted(notes(folder, "saw"), key=lambda each: each["rank"])
    places = {"stdout": done.stdout, "stderr": done.stderr}
    places |= {"/".join(f.relative_to(logs).parts[1:]): f.read_text() for f in logs.rglob("*.log")}
    lines = {
        place: sorted(filter(FRUIT.search, text.split("\n"))) for place, text in places.items()
    }
    for file in [noted, *logs.rglob("*.log")]:
        file.unlink()
    assert "✓" not in done.stdout
    return seen, {place: found for place, found in lines.items() if found}


@pytest.mark.parametrize(
    ("flags", "target", "env"),
    [
        ("--standalone --nproc-per-node=2 --max-restarts 3", [workload("report_environment")], {}),
        (
            "--nproc_per_node 3 --role trainer --log-dir logs -r 0:1 -t 1:3,2:1 "
            "--duplicate-stdout-filters pear --local-ranks-filter 0,1",
            ["-m", "report_environment"],
            {"OMP_NUM_THREADS": "2"},
        ),
        (
            "--virtual-local-rank --rdzv-id job-7 --master-port 29611 --tee 3",
            ["--no-python", sys.executable, "-u", workload("report_environment")],
            {
                "PET_NPROC_PER_NODE": "2",
                "CUDA_VISIBLE_DEVICES": "4,6",
                "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "<${rank}> ",
            },
        ),
    ],
    ids=["script", "module", "program"],
)
def test_a_script_sees_the_same_and_its_output_goes_to_the_same_places(
    tmp_path, flags, target, env
):
    theirs, their_lines = outcome(TORCHRUN, tmp_path, flags, target, env)
    ours, our_lines = outcome(ELAUNCH, tmp_path, flags, target, env)
    assert our_lines == their_lines != {}
    assert len(ours) == len(theirs) > 1
    for our, their in zip(ours, theirs, strict=True):
        for key in ("argv", "cwd", "path", "main", "unbuffered"):
            assert our[key] == their[key], key
        differing = {name for name, _ in our["env"].items() ^ their["env"].items()}
        random_id = set() if "--rdzv-id" in flags else {"TORCHELASTIC_RUN_ID"}
        of_programs = {"PYTHONPATH", "ELAUNCH_PROGRAM", "ELAUNCH_WORKER"}
        attaching = of_programs if "--no-python" in target else set()
        assert differing <= OWN_VALUES | ADDED | random_id | attaching
        assert their["env"].keys() <= our["env"].keys()


def test_an_error_that_a_programs_child_recorded_explains_its_end(launcher):
    (launcher.folder / "train.py").write_text(
        "from torch.distributed.elastic.multiprocessing.errors import record\n"
        "record(lambda: {}['weights'])()\n"
    )
    words = ("--log-dir=logs", "--no-python", "sh", "-c", f"{sys.executable} train.py; exit 7")
    (incident,) = launcher.start(*words).finish(1).status()["incidents"]
    assert "raised KeyError: 'weights'" in incident["summary"]
    (file,) = launcher.folder.glob("logs/*/attempt_0/0/error.json")
    assert json.loads(file.read_text())["message"]["message"] == "KeyError: 'weights'"


def test_a_signal_is_passed_on_as_it_came(launcher):
    (launcher.folder / "train.py").write_text(
        "import signal, script\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())\n"
        "script.note('ready')\n"
        "script.note('got', number=signal.sigwait(signal.valid_signals()))\n"
    )
    words = ("--nproc-per-node=2", "--signals-to-handle=SIGTERM,SIGUSR1", "train.py")
    run = launcher.start(*words, PYTHONPATH=WORKLOADS)
    run.until(lambda: len(run.notes("ready")) == 2)
    run.process.send_signal(signal.SIGUSR1)
    assert [each["number"] for each in run.finish(75).notes("got")] == [signal.SIGUSR1] * 2
    assert run.status()["incidents"][0]["summary"] == "stopped by SIGUSR1"
