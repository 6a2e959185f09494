"""Checks a real launch in a temporary folder: two ranks all-reduce a vector."""

import os
import secrets
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from elaunch.config.settings import Settings
from elaunch.doctor import ranks
from elaunch.doctor.limits import remove_tree
from elaunch.doctor.results import Check, CheckMessage, CheckResult, ScratchFolder, failure, ok
from elaunch.journal import status
from elaunch.protocol.errors import UsageError
from elaunch.protocol.exit_codes import describe_exit
from elaunch.protocol.text import format_duration
from elaunch.system import accelerators, processes

_LIMIT, _GRACE = 180.0, 15.0
# These expire before _LIMIT, so that the launcher names the rank that hangs.
_DEADLINES = {"rendezvous": 60, "first_step": 60, "step": 60, "shutdown": 1}
_LAST_LINES = 3
_FIX = "fix the problems above first; to see all of the output, run `{command}`"
_FIX_NCCL = (
    ", with NCCL_DEBUG=INFO. If NCCL_P2P_DISABLE=1 cures a hang, turn off the IOMMU or PCIe's ACS"
)


def check(framework: str | None, gpus: int, given: Settings) -> Check:
    """Without a framework, the check still tests Ray, the agent and the ranks."""
    name = f"{framework}-collective" if framework else "launch"
    script = str(Path(ranks.__file__).with_name(f"with_{framework or 'nothing'}.py"))
    on_gpus = gpus >= ranks.WORLD_SIZE
    command = f"elaunch --nproc-per-node={ranks.WORLD_SIZE} {script}"
    if not on_gpus and framework:
        command = " ".join([*(kind.hide for kind in accelerators.KINDS), command])
    fix = _FIX.format(command=command) + (_FIX_NCCL if on_gpus else "")

    def body() -> Iterator[CheckMessage]:
        folder = Path(tempfile.gettempdir(), f"elaunch-doctor-{secrets.token_hex(8)}")
        yield ScratchFolder(os.fsencode(folder), str(folder))
        folder.mkdir(mode=0o700)
        began = time.monotonic()
        code = _launch(script, folder, on_gpus, given)
        result = _judge(name, folder, code, time.monotonic() - began, fix)
        remove_tree(str(folder))
        yield result

    return Check(name, body, fix, _LIMIT, remove_tree, _GRACE)


def _launch(script: str, folder: Path, on_gpus: bool, given: Settings) -> int:
    """Launch the script, with only those of the user's settings that change how a rank starts."""
    settings = {
        "run.dir": folder / "run",
        "workers.per_node": ranks.WORLD_SIZE,
        "restart.max": 0,
        "restart.warm": given.restart.warm,
        "memory.allocator": given.memory.allocator,
        **{f"timeouts.{name}": seconds for name, seconds in _DEADLINES.items()},
    }
    words = [f"{key}={value}" for key, value in settings.items()]
    # These would make the launcher look for other nodes, or write outside the folder.
    excluded = ("PET_", "SLURM_", "JAX_COMPILATION_CACHE_DIR")
    variables = {name: value for name, value in os.environ.items() if not name.startswith(excluded)}
    variables["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
    variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if not on_gpus:  # two ranks cannot share one GPU, or a host's TPU
        variables |= accelerators.HIDE_ALL
    with (folder / "output").open("wb") as output:
        return subprocess.call(
            [*processes.python_command("elaunch"), *words, script],
            env=variables,
            stdout=output,
            stderr=output,
            # If the check is killed, the launcher stops as for a preemption, and cleans up.
            preexec_fn=lambda: processes.die_with_parent(signal.SIGTERM),
        )


def _judge(name: str, folder: Path, code: int, seconds: float, fix: str) -> CheckResult:
    lines = (folder / "output").read_text(errors="replace").splitlines()
    if code:
        try:
            incidents = status.read(folder / "run").incidents
        except UsageError:  # the run never began
            incidents = []
        if not incidents:
            summary = " ".join(lines[-_LAST_LINES:])
            return failure(name, f"the launcher {describe_exit(code)}: {summary}", fix)
        incident = incidents[0][1]
        summary = "; ".join([incident.summary, *incident.details])
        return failure(name, summary, " ".join([*incident.advice[:1], fix]))
    answers = ranks.answers_in(lines)
    if [answer[:2] for answer in answers] != ranks.EXPECTED:
        summary = f"the ranks and their sums were {[answer[:2] for answer in answers]}, "
        return failure(name, f"{summary}and should be {ranks.EXPECTED}", fix)
    return ok(name, f"two ranks {answers[0][2]}; the launch took {format_duration(seconds)}")
