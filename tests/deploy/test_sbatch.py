"""What `elaunch slurm` prints, and what it refuses."""

import os
import subprocess

import pytest
from awkward import ARGUMENTS

from elaunch.cli import slurm
from elaunch.protocol.errors import UsageError


@pytest.fixture
def render(capsysbinary):
    def script(*words):
        slurm.main(list(words))
        return os.fsdecode(capsysbinary.readouterr().out)

    return script


def directives(script):
    return {line.removeprefix("#SBATCH ") for line in script.splitlines() if line[:3] == "#SB"}


def test_arguments_come_through_the_shell_and_add_no_directive(render, tmp_path):
    words = ["run.name=x\n#SBATCH --hold", "train.py", *ARGUMENTS, "\udcff'"]
    script = render(*words)
    assert directives(script) ^ directives(render("train.py")) == {
        "--job-name=x-sbatch-hold",
        "--job-name=train",
    }
    shown = subprocess.run(
        ["bash", "-c", f"srun() {{ printf '%s\\0' \"$@\"; }}\n{script}"],
        capture_output=True,
        cwd=tmp_path,
    )
    assert os.fsdecode(shown.stdout).split("\0")[-len(words) - 1 : -1] == words


def test_the_allocation_follows_the_options_and_the_settings(render):
    options = ("--gpus=8", "--cpus=64", "--memory=1.5GiB", "--time=1h30s", "--partition=a,b")
    settings = ("--nnodes=1:5", "nodes.allowed=[2,4]", "timeouts.shutdown=5m")
    script = render(*options, *settings, "train.py")
    assert directives(script) >= {
        *("--gpus-per-node=8", "--cpus-per-task=64", "--mem=1536M", "--time=61", "--partition=a,b"),
        *("--nodes=2-4", "--no-kill", "--signal=USR1@330"),
    }
    assert "workers.per_node=8" in script
    assert "--exclusive" in directives(render("train.py")) - directives(script)


def test_the_step_that_prints_a_script_leaves_no_trace_in_it(render, monkeypatch):
    outside = render("train.py")
    for name in ("SLURM_STEP_ID", "SLURM_STEP_NUM_NODES", "SLURM_STEP_NUM_TASKS"):
        monkeypatch.setenv(name, "2")
    assert render("train.py") == outside


@pytest.mark.parametrize(
    ("word", "told"),
    [
        ("--name=a\n#SBATCH --hold", "one word"),
        ("--partition=a --hold", "one word"),
        ("--time=240", "with its unit"),
        ("--time=3m", "would never train"),
        ("run.signals=[SIGHUP]", "add it to run.signals"),
        ("run.resume=never", "start over"),
        ("--rdzv-endpoint=a:1", "nodes.endpoint depends on"),
        ("--standalone", "for one node"),
    ],
)
def test_bad_input_is_refused_with_its_cause(render, word, told):
    with pytest.raises(UsageError, match=told):
        render(word, "--nnodes=2", "train.py")
