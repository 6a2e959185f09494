import pytest

from elaunch.config.slurm_variables import defaults
from elaunch.protocol.errors import UsageError

JOB = {"SLURM_JOB_ID": "4711", "SLURM_NODEID": "2", "SLURM_JOB_NUM_NODES": "8"}
STEP = JOB | {
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_NODES": "3",
    "SLURM_STEP_NUM_TASKS": "3",
    "SLURM_STEP_NODELIST": "gpu[1-3]",
}


@pytest.mark.parametrize(
    ("hostlist", "first"),
    [
        ("a,b,c", "a"),
        ("gpu[007-008,020]", "gpu007"),
        ("gpu[9,11-12],cpu1", "gpu9"),
        ("login.lab,gpu[1,3]", "login.lab"),
        ("rack[2-3]-gpu[01,04]-ib", "rack2-gpu01-ib"),
    ],
)
def test_the_first_host_of_the_step_is_the_head(hostlist, first):
    found = defaults(STEP | {"SLURM_STEP_NODELIST": hostlist})
    host, port = found["nodes.endpoint"].split(":")
    assert (host, 1024 < int(port) < 32768) == (first, True)
    assert [found[f"nodes.{key}"] for key in ("min", "max", "rank")] == ["3", "3", "2"]


def test_jobs_and_steps_that_share_a_node_get_other_ports():
    steps = [STEP, STEP | {"SLURM_STEP_ID": "1"}, STEP | {"SLURM_JOB_ID": "4712"}]
    assert len({defaults(step)["nodes.endpoint"] for step in steps}) == 3


def test_one_node_only_learns_of_the_warning_signal():
    found = defaults(STEP | {"SLURM_STEP_NUM_NODES": "1", "SLURM_STEP_NUM_TASKS": "1"})
    assert found == {"run.signals": "[SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1]"}


@pytest.mark.parametrize(
    "shell", [{}, JOB, STEP | {"SLURM_STEP_ID": "4294967290"}, STEP | {"SLURM_PTY_PORT": "4000"}]
)
def test_a_shell_in_an_allocation_is_left_alone(shell):
    assert defaults(shell) == {}


@pytest.mark.parametrize(
    ("change", "told"),
    [
        ({"SLURM_STEP_NUM_TASKS": "24"}, "--ntasks-per-node=1"),
        ({"SLURM_STEP_NODELIST": "gpu[1-"}, "SLURM_STEP_NODELIST"),
        ({"SLURM_NODEID": ""}, "SLURM_NODEID"),
    ],
)
def test_a_step_that_cannot_work_is_refused(change, told):
    with pytest.raises(UsageError, match=told):
        defaults(STEP | change)
