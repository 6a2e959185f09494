"""Derives settings from Slurm's variables, when `srun` starts elaunch on each node."""

import re
from collections.abc import Mapping

from elaunch.config.settings import RunSettings
from elaunch.protocol.errors import UsageError
from elaunch.protocol.text import count

WARNING_SIGNAL = "SIGUSR1"

_PORTS = range(20000, 29000)  # below torchrun's default, NodePorts and the ephemeral range
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the batch script, salloc's shell and ssh logins are steps too


def in_step(environment: Mapping[str, str]) -> bool:
    """Return whether `srun` started this process as a task, and not as a shell."""
    step = environment.get("SLURM_STEP_ID", "")
    is_ordinary = step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP
    return is_ordinary and "SLURM_PTY_PORT" not in environment


def defaults(environment: Mapping[str, str]) -> dict[str, str]:
    """Return values by setting. Outside a step there are none, since no other node was started."""
    if not in_step(environment):
        return {}
    found = {"run.signals": f"[{','.join([*RunSettings().signals, WARNING_SIGNAL])}]"}
    nodes = _number(environment, "SLURM_STEP_NUM_NODES")
    tasks = _number(environment, "SLURM_STEP_NUM_TASKS")
    if tasks > nodes:
        raise UsageError(
            f"srun started {tasks} tasks on {count(nodes, 'node')}, but elaunch starts a "
            "node's ranks itself. Give srun --ntasks-per-node=1, and elaunch --nproc-per-node"
        )
    if nodes == 1:
        return found
    # A job's steps may run side by side.
    job, step = _number(environment, "SLURM_JOB_ID"), _number(environment, "SLURM_STEP_ID")
    port = _PORTS[(job * 7 + step) % len(_PORTS)]
    return found | {
        "nodes.min": str(nodes),
        "nodes.max": str(nodes),
        "nodes.rank": str(_number(environment, "SLURM_NODEID")),
        "nodes.endpoint": f"{_first_host(environment.get('SLURM_STEP_NODELIST', ''))}:{port}",
    }


def _first_host(hostlist: str) -> str:
    """Return `rack2-gpu007` for `rack[2-3]-gpu[007-012,020],cpu1`."""
    host = re.sub(r"\[(\d+)[\d,-]*\]", r"\1", hostlist).partition(",")[0]
    if not re.fullmatch(r"[\w.-]+", host):
        raise _unreadable("SLURM_STEP_NODELIST", hostlist)
    return host


def _number(environment: Mapping[str, str], name: str) -> int:
    if not (value := environment.get(name, "")).isdecimal():
        raise _unreadable(name, value)
    return int(value)


def _unreadable(name: str, value: str) -> UsageError:
    return UsageError(
        f"this looks like a step of srun, but {name} is {value!r}. Pass all of Slurm's variables "
        "on, or unset SLURM_STEP_ID and give --nnodes and --rdzv-endpoint"
    )
