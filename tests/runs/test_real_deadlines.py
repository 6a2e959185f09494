"""Real ranks that block their exit, deadlock, work for long, or sit in a debugger."""

import contextlib
import sys

import pytest

from harness import Launcher, workload

SHORT = ("timeouts.step=4", "restart.max=3")


def finish_blocked(launcher, framework, *kinds, program=()):
    words = (*program, workload("blocked_exit"), framework, *kinds)
    run = launcher.start(f"workers.per_node={len(kinds)}", *SHORT, *words).finish()
    assert (run.blame(), len(run.notes("end"))) == ([], len(kinds))
    results = [file.read_text() for file in (launcher.folder / "notes").glob("result-*")]
    assert results == ["result"] * len(kinds), "the other exit handlers must still run"
    return run


@pytest.mark.core
def test_whatever_blocks_the_exit_is_named_and_the_script_keeps_its_success(launcher):
    output = finish_blocked(launcher, "torch", "thread", "executor", "handler", "child").output
    assert "rank 0: thread feeder is in prefetch_for_ever (blocked_exit.py:" in output
    assert "rank 1: thread pool_0 is in prefetch_for_ever" in output
    assert "rank 2: an exit handler is in prefetch_for_ever" in output
    assert "rank 3: a child process is in prefetch_for_ever" in output


@pytest.mark.slow
def test_an_upload_is_left_to_finish_and_a_rank_that_waits_for_its_peers_is_not_named(launcher):
    run = finish_blocked(launcher, "jax", "upload", "thread", "nothing")
    assert len(run.notes("uploaded")) == 1
    assert "rank 1: thread feeder is in prefetch_for_ever" in run.output
    assert "rank 2:" not in run.output


@pytest.mark.slow
def test_a_program_goes_on_after_its_blocked_python(launcher):
    (launcher.folder / "run.sh").write_text(f'set -e\n{sys.executable} "$@"\necho went on\n')
    run = finish_blocked(launcher, "torch", "thread", "executor", program=["run.sh"])
    assert run.output.count("went on") == 2


SPAWNS = """
import sys, threading, torch, torch.distributed as dist
def feed():
    threading.Event().wait()
def train(rank):
    dist.init_process_group("gloo", rank=rank, world_size=2)
    threading.Thread(target=feed).start()
if __name__ == "__main__":
    torch.multiprocessing.start_processes(train, nprocs=2, start_method=sys.argv[1])
    print("went on")
"""


@pytest.mark.drill
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_script_goes_on_after_its_blocked_ranks(launcher, method):
    (launcher.folder / "train.py").write_text(SPAWNS)
    run = launcher.start(*SHORT, "train.py", method).finish()
    assert (run.blame(), run.output.count("went on")) == ([], 1)
    assert "is in feed (train.py:4)" in run.output


STALLS = """
import os, threading, torch, torch.distributed as dist
class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 9
    def __getitem__(self, row):
        if row == 5 and os.environ["STALL"] == "loader":
            threading.Event().wait()
        return torch.ones(1)
dist.init_process_group("gloo")
optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
for step, batch in enumerate(torch.utils.data.DataLoader(Data(), num_workers=2)):
    if (dist.get_rank(), step) == (1, 5):
        os.dup2(os.pipe()[0], 0)
        breakpoint()
    dist.all_reduce(batch)
    optimizer.step()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stall", "words"),
    [("loader", "__getitem__ (train.py:8)"), ("pdb", "is in a debugger")],
)
def test_the_first_warning_tells_a_deadlock_from_a_debugger(launcher, stall, words):
    (launcher.folder / "train.py").write_text(STALLS)
    run = launcher.start("workers.per_node=2", "train.py", STALL=stall)
    run.until(lambda: words in run.output)
    assert "are in <module>" not in run.output, "an idle worker has that frame from its parent"


@pytest.mark.drill
@pytest.mark.timeout(300)
@pytest.mark.parametrize("script", ["torch_job", "jax_job"])
def test_a_sleeping_rank_is_back_in_training_within_90_s_on_default_settings(launcher, script):
    words = ("workers.per_node=2", workload(script), 40)
    run = launcher.start(*words, RANK_FAULTS="hang 1 20", PACE=0.05)
    assert run.process.wait(240) == 0, run.output
    (fault,) = run.notes("rank_fault")
    steps = [each for each in run.notes("step") if each["rank"] == 1 and each["step"] == 20]
    print(
        f"{script}: back in training after {steps[0]['time'] - fault['time']:.1f} s\n{run.output}"
    )
    assert steps[0]["time"] - fault["time"] < 90
    assert run.blame() == [("hang", [1], 20)]
    assert "this does not count as a failure" in run.output


@pytest.mark.drill
@pytest.mark.timeout(600)
def test_the_learned_deadline_spares_a_rank_that_works_or_is_debugged_for_90_s(tmp_path):
    pauses = ("in_thread", "in_child", "write_slowly", "download_slowly", "sit_at_a_prompt")
    with contextlib.ExitStack() as stack:
        runs = []
        for pause, script in zip(pauses, ["torch_job", "jax_job"] * 3, strict=False):
            words = ("workers.per_node=2", workload(script), 30)
            launcher = stack.enter_context(Launcher(tmp_path / pause))
            runs.append(launcher.start(*words, RANK_FAULTS="pause 1 20", PAUSE=pause))
            runs[-1].until(lambda: runs[-1].notes("rank_fault"))
        for run in runs:
            assert run.finish().blame() == []
            assert "rank 1 is busy" in run.output or "rank 1 is in a debugger" in run.output


@pytest.mark.drill
@pytest.mark.timeout(900)
@pytest.mark.parametrize("script", ["ddp_script", "jax_script"])
def test_rank_0_may_tokenise_for_6_minutes_before_it_joins(launcher, script):
    run = launcher.start("workers.per_node=2", workload(script), 5, RANK_FAULTS="tokenise 0 start")
    assert run.process.wait(800) == 0, run.output
    assert (len(run.notes("rank_fault")), run.blame()) == (1, [])
    assert "rank 0 is busy" in run.output
