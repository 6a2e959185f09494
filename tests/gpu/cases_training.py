"""Healthy jobs, and killed ones that must resume exactly."""

import os
import signal
import sys

from case import (
    ON_GPU,
    WORKLOADS,
    blame,
    case,
    figure,
    fired,
    kill_after_a_snapshot,
    recorded,
    snapshot_step,
    warnings,
)

from elaunch.protocol.entries import FROM_MEMORY, AttemptTimed, Resumed
from harness import free_port

BACKEND = "nccl" if ON_GPU else "gloo"
# XLA otherwise picks kernels by timing them, which may differ from launch to launch.
DETERMINISTIC = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "XLA_FLAGS": "--xla_gpu_deterministic_ops=true --xla_gpu_autotune_level=0",
}


def digests(run, steps):
    return {note["rank"]: note["digest"] for note in run.notes("end") if note["step"] == steps}


def resumes(run):
    return [(each.source == FROM_MEMORY, each.step) for each in recorded(run, Resumed) if each.step]


@case()
def nccl_under_torchrun(launch):
    """The control: if this fails, two ranks cannot share this GPU, with or without elaunch."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    run = launch.command(*torchrun, WORKLOADS / "collectives.py", "sums", GLOO_SOCKET_IFNAME="lo")
    run.finish()
    assert [note["total"] for note in run.notes("end")] == [3, 3]


@case()
def nccl_groups(launch):
    run = launch.job("groups", ranks=2, settings=["restart.max=0"]).finish()
    assert [note["backend"] for note in run.notes("joined")] == [BACKEND] * 2
    assert [note["totals"] for note in run.notes("summed")] == [[3, 3]] * 2
    assert sorted(note["total"] for note in run.notes("subgroup")) == [1, 2]


@case(each=["torch", "jax"])
def warm_start(launch, framework):
    run = launch.job("small_job", framework, RANK_FAULTS="kill 0 5").finish()
    assert (fired(run), blame(run)) == ([("kill", 0)], [("crash", [0])])
    assert run.notes("start")[1]["warm"], warnings(run)
    assert [note["on_gpu"] for note in run.notes("joined")] == [ON_GPU] * 2


@case(limit=150, each=["torch", "jax"])
def exact_resume(launch, framework):
    """From a snapshot after a kill, and then from a checkpoint in another launch."""

    def train(folder, steps, **env):
        env |= DETERMINISTIC | {"STEPS": steps, "folder": folder}
        return launch.job(f"{framework}_training", ranks=2, **env)

    undisturbed = train("undisturbed", 30)
    killed = train("killed", 20, RANK_FAULTS="wait 1 12")
    kill_after_a_snapshot(killed)
    killed.finish()
    extended = train("killed", 30).finish()
    undisturbed.finish()
    assert (blame(undisturbed), blame(extended)) == ([], [("crash", [1])])
    (in_memory, step), stored = resumes(extended)
    assert (in_memory, 0 < step <= 12, stored) == (True, True, (False, 20)), resumes(extended)
    assert len(digests(undisturbed, 30)) == 2
    assert digests(extended, 30) == digests(undisturbed, 30)
    assert digests(extended, 20) != digests(undisturbed, 30)


@case(limit=150)
def loss_spike(launch):
    def train(folder, **env):
        env |= DETERMINISTIC | {"STEPS": 80, "folder": folder}
        return launch.job("torch_training", ranks=2, settings=["restart.on_spike=rollback"], **env)

    undisturbed, spiked = train("undisturbed"), train("spiked", RANK_FAULTS="miscalculate 1 40")
    assert (blame(undisturbed.finish()), blame(spiked.finish())) == ([], [("spike", [1])])
    assert digests(spiked, 80) == digests(undisturbed, 80)


@case(limit=120)
def jax_mesh_and_transfer_guard(launch):
    def train(folder, **env):
        return launch.job("jax_training", "guarded", STEPS=20, folder=folder, **DETERMINISTIC | env)

    undisturbed, killed = train("undisturbed"), train("killed", RANK_FAULTS="wait 0 12")
    kill_after_a_snapshot(killed)
    assert (blame(undisturbed.finish()), blame(killed.finish())) == ([], [("crash", [0])])
    assert [in_memory for in_memory, _ in resumes(killed)] == [True]
    assert digests(killed, 20)[0] == digests(undisturbed, 20)[0]


def kill_after_two_snapshots(run):
    """The first cannot overlap. Returns the first attempt's steps, once the restore is checked."""
    first = run.until(lambda: snapshot_step(run))
    run.until(lambda: snapshot_step(run) > first)
    (run.folder / "hold").touch()
    (held,) = run.until(lambda: run.notes("held"))
    os.kill(held["pid"], signal.SIGKILL)
    (restored,) = run.until(lambda: run.notes("restored"))
    run.until(lambda: resumes(run) and recorded(run, AttemptTimed))
    steps = {note["step"]: note for note in run.notes("step")}
    assert resumes(run) == [(True, restored["step"])]
    # A copy that the next optimizer step had overtaken would be a mix of two steps.
    assert restored["digest"] == steps[restored["step"]]["digest"]
    return list(steps.values())


@case(limit=120)
def snapshots_pinned_and_overlapped(launch):
    run = launch.job("large_state")
    steps = kill_after_two_snapshots(run)
    waited = sum(note["in_commit"] + note["before_step"] for note in steps)
    counted = recorded(run, AttemptTimed)[0].attempt_times.saving
    figure(f"Snapshots held training up for {waited:.2f} s, and elaunch counted {counted:.2f} s.")
    assert steps[-1]["slots"], "no snapshot memory is mapped"
    if ON_GPU:
        assert all(steps[-1]["slots"]), f"not every slot is pinned: {steps[-1]['slots']}"
        assert any(note["copying"] for note in steps), "no copy outlasted its commit"
    # Two clocks around the same waits, so a busy machine does not part them.
    assert counted > 0.8 * waited - 0.002 * len(steps)


@case(limit=120)
def snapshots_with_pinning_refused(launch):
    run = launch.job("large_state", "refuse-pinning")
    steps = kill_after_two_snapshots(run)
    assert not any(steps[-1]["slots"])
    if ON_GPU:
        assert run.notes("refused"), "cudaHostRegister was never called"
        assert [text for text in warnings(run) if " pin" in text], warnings(run)


@case()
def jax_preemption_service(launch):
    run = launch.job("jax_script", "sync-point", ranks=2).finish()
    assert [note["reached"] for note in run.notes("end")] == [[False] * 3] * 2


@case()
def extension_build_killed(launch):
    variables = {"TORCH_EXTENSIONS_DIR": os.path.abspath("extensions")}
    run = launch.job("extension", settings=["restart.max=1"], **variables)
    run.until(lambda: run.named("cc1plus") and run.named("gate.h"))
    os.kill(run.notes("building")[0]["pid"], signal.SIGKILL)
    assert blame(run.finish()) == [("crash", [0])]
    assert [note["answer"] for note in run.notes("end")] == [42]
