"""torchrun's flags and variables, as settings."""

import argparse

import pytest
from torch.distributed.run import get_args_parser

from elaunch import UsageError
from elaunch.cli import run, torchrun
from elaunch.cli.command_line import parse
from harness import ROOT, elaunch, workload

ACTIONS = [each for each in get_args_parser()._actions if each.option_strings]
ACTIONS = [each for each in ACTIONS if not isinstance(each, argparse._HelpAction)]


def request_of(line):
    return run.request_of(parse([*line.split(), workload("plain")]))


@pytest.mark.parametrize("action", ACTIONS, ids=lambda action: action.dest)
def test_every_flag_of_the_installed_torchrun_is_known_and_in_the_manual(action):
    for spelling in action.option_strings:
        rest = ["1"]
        flag, _ = torchrun.take(spelling, rest)
        assert (flag.name.replace("-", "_"), len(rest)) == (action.dest, action.nargs == 0)
    assert f"`--{flag.name}`" in (ROOT / "docs/torchrun.md").read_text()


@pytest.mark.parametrize(
    "line",
    [
        "--nproc-per-node=3 --max-restarts=2",
        "--nproc_per_node 3 restart.max=2",
        "--nproc 9 --max_restarts 2 --nproc-per-node 3 --nnode=1 --standalone",
        "workers.per_node=3 --nproc-per-node=3 --max-restarts 2 ++restart.max=2",
        "--nproc-per-node=3 --shutdown-timeout=60 timeouts.shutdown=1m restart.max=${nodes.max}"
        " nodes.max=2",
    ],
)
def test_flags_and_overrides_mix(line):
    request = request_of(line)
    assert (request.workers.per_node, request.restart.max) == (3, 2)


def test_a_variable_yields_to_a_flag_and_to_an_override(monkeypatch):
    for name, value in {"NPROC_PER_NODE": "5", "MAX_RESTARTS": "5", "TEE": "3"}.items():
        monkeypatch.setenv(f"PET_{name}", value)
    monkeypatch.setenv("PET_NO_PYTHON", "0")
    request = request_of("--nproc-per-node=2 restart.max=1")
    assert (request.workers.per_node, request.restart.max, request.logs.tee.of_all) == (2, 1, 3)
    assert request.target == [workload("plain")]


def test_flags_with_no_meaning_here_get_a_line_each():
    notices = request_of("--monitor_interval 5 --rdzv-backend=c10d").notices
    assert [text.partition(" has no effect: ")[0] for text in notices] == [
        "--rdzv-backend=c10d",
        "--monitor_interval=5",
    ]


@pytest.mark.parametrize(
    ("line", "endpoint", "rank"),
    [
        ("--nnodes=2 --rdzv-endpoint=head", "head:29400", None),
        ("--nnodes=2 --rdzv-endpoint=[::1]:7 --master-addr=other", "[::1]:7", None),
        ("--nnodes=2 --master-addr=head --node-rank=01", "head:29500", 1),
        ("--nnodes=1:4 --master-port=7 --node_rank 0", "127.0.0.1:7", 0),
        ("--nnodes=2 --node-rank=0", "127.0.0.1:29500", 0),
        ("--nnodes=2 --rdzv-endpoint=h --rdzv-backend=c10d --node-rank=0", "h:29400", None),
        (
            "--nnodes=2 --rdzv-endpoint=h --rdzv-backend=c10d --rdzv-conf=a=1,is_host=1",
            "h:29400",
            0,
        ),
        ("--nnodes=1:4", None, None),
        ("--master-addr=head --node-rank=0", None, None),
    ],
)
def test_the_flags_say_where_nodes_meet(line, endpoint, rank):
    join = request_of(line).join
    assert ((str(join.endpoint), join.rank) if join else (None, None)) == (endpoint, rank)


def test_each_task_of_a_job_array_is_a_run_of_its_own(monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "3")
    assert [str(request_of(line).run.dir) for line in ("", "run.name=x")] == [
        "runs/plain/3",
        "runs/x",
    ]


def test_cpu_counts_the_cores_that_may_be_used(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {1, 5, 7})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    counts = [request_of(f"--nproc-per-node={word}").workers.per_node for word in ("cpu", "auto")]
    assert counts == [3, 3]


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("--nproc-per-node=2 workers.per_node=3", ["--nproc-per-node=2", "workers.per_node=3"]),
        ("--nnodes=1:2 nodes.max=3", ["--nnodes=1:2", "nodes.max=3"]),
        ("--nnodes=3:2", ["--nnodes=3:2", "nodes.min=3", "nodes.max=2"]),
        ("--nnodes=0", ["--nnodes=0"]),
        ("--nnodes=1:2:3", ["--nnodes=1:2:3", "2:4"]),
        ("--nnodes=2", ["--rdzv-endpoint"]),
        ("--nnodes=2 --rdzv-endpoint=head:0", ["head:0", "port"]),
        ("--nnodes=2 --rdzv-endpoint=http://head:1", ["http://head:1", "HOST:PORT"]),
        ("--nnodes=2:4 nodes.allowed=2,8", ["nodes.allowed=2,8"]),
        ("cluster.address=ray://head:10001", ["HOST:6379"]),
        ("cluster.address=auto --nproc-per-node=gpu", ["cluster.gpus"]),
        ("--node-rank=1", ["--node-rank", "--nnodes"]),
        ("--nproc-per-node=xpu", ["give their number"]),
        ("--nproc-per-node --standalone", ["--nproc-per-node needs"]),
        ("--tee=4", ["--tee=4", "0:1,1:3"]),
        ("--rdzv=1", ["--rdzv-id or"]),
        ("--nprocs-per-node=2", ["Did you mean --nproc-per-node"]),
        ("--signals-to-handle=SIGKILL", ["SIGKILL"]),
        ("--logs-specs=mine", ["--logs-specs=mine"]),
        ("--role=\udcff", ["not valid UTF-8"]),
        ("-m --no-python", ["-m and --no-python"]),
        ("-m", ["without .py"]),
        ("--no-python", ["make it executable"]),
    ],
)
def test_bad_flags_are_named(line, named):
    with pytest.raises(UsageError) as refusal:
        request_of(line)
    assert [word for word in named if word not in str(refusal.value)] == []


def test_a_log_dir_that_cannot_be_written_is_refused(tmp_path):
    done = elaunch("--log-dir=/proc/logs", "-r3", workload("plain"), cwd=tmp_path)
    assert (done.returncode, "Choose another --log-dir" in done.stderr) == (2, True)


def test_a_refusal_exits_2_and_hydras_short_flag_is_explained(tmp_path):
    done = elaunch("-m", "+recipe=librispeech", "recipe.seed=1,2", cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "--multirun" in done.stderr
    assert not list(tmp_path.iterdir())
