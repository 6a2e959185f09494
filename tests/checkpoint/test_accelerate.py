"""An `Accelerator` and its loaders in a job's state. `accelerate_loops` explains the cases."""

import collections
import functools
import importlib.util

import pytest
import torch
from jobs import Crash, job_at, run_with_crashes
from test_accelerate_wrappers import fresh_accelerate  # noqa: F401
from torch.utils.data import DataLoader

import elaunch
from elaunch.journal import jsonl
from elaunch.protocol import entries
from harness import notes, run_ranks, workload
from workloads.accelerate_loops import ROWS, Rows, endless, make_accelerator, make_loader, train

pytestmark = pytest.mark.filterwarnings("ignore:.*(set_vital|worker processes|lr_scheduler)")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def drill(*values):
    return pytest.param(*values, marks=pytest.mark.drill)


@pytest.mark.parametrize(
    "case",
    [
        "alone augment bf16 scaler",
        "epochs seedable",
        "cut generator",
        "early evaluate",
        "peek buckets",
        "dispatch augment",
        "stateful augment epochs",
        "stream shard python-noise",
        "stream stateful",
        "stream own-state stateful",
        "persistent",
        slow("workers epochs"),
        slow("stream workers augment"),
        slow("stream persistent"),
        slow("stateful persistent seedable"),
    ],
)
def test_a_loop_resumes_exactly(tmp_path, capfd, case):
    expected = train(job_at(tmp_path / "whole"), case)
    # An epoch has 22 batches, and an optimizer step three.
    crashes = [1, 5, 7] if "cut" in case else [4, 21, 22, 25]
    resumed = run_with_crashes(lambda job: train(job, case), tmp_path / "run", crashes)
    assert resumed.steps == {n: it for n, it in expected.steps.items() if n >= crashes[-1]}
    assert resumed.digest == expected.digest
    assert "could not be resumed" not in capfd.readouterr().err


@pytest.mark.parametrize("case", ["augment evaluate", "seedable"])
def test_a_job_sees_the_batches_of_a_plain_loop(tmp_path, case):
    """Without elaunch, `zip` would keep Accelerate from counting the epochs."""
    plain = collections.namedtuple("Plain", "rank restore steps commit")(0, dict, range, dict)
    assert train(job_at(tmp_path), f"{case} epochs")[:2] == train(plain, case, 66)[:2]


def test_a_late_resume_loads_no_earlier_batch(tmp_path):
    resumed = run_with_crashes(lambda job: train(job, "", 22), tmp_path, [20])
    assert len(resumed.loaded) == ROWS - 2 * 20


def test_what_the_tree_has_elsewhere_is_left_out_of_the_accelerator(tmp_path):
    for case in ("both", "alone"):
        train(job_at(tmp_path / case), case, 3)
    both, alone = (elaunch.load(tmp_path / case) for case in ("both", "alone"))
    assert both["accelerator"].keys() == {"accumulation", "loader_1", "registered"}
    assert alone["accelerator"].keys() == both["accelerator"].keys() | both.keys() - {"accelerator"}
    torch.testing.assert_close(alone["accelerator"]["model"], both["model"])


def test_a_stateful_loader_resumes_from_what_earlier_versions_stored(tmp_path):
    class AsBefore:
        def __init__(self, loader):
            self.loader = loader

        def state_dict(self):
            return self.loader.state_dict()

        def load_state_dict(self, state):
            raise NotImplementedError

    def script(job, wrap=lambda loader: loader):
        loader = make_accelerator({"stateful"}).prepare(DataLoader(range(10)))
        state, seen = job.restore({"loader": elaunch.PerRank(wrap(loader))}), []
        for _, batch in zip(job.steps(12), endless(loader), strict=False):
            seen.append(batch.item())
            job.commit(state)
        return seen

    with pytest.raises(Crash):
        script(job_at(tmp_path, 3), AsBefore)
    assert run_with_crashes(script, tmp_path, [6]) == [6, 7, 8, 9, 0, 1]


def test_another_batch_size_continues_with_the_epochs_remaining_rows(tmp_path):
    rows = []

    def script(job, batch_size):
        loader = make_accelerator(()).prepare(DataLoader(range(ROWS), batch_size, shuffle=True))
        state = job.restore({"loader": loader})
        for _, batch in zip(job.steps(20), endless(loader), strict=False):
            rows.extend(batch.tolist())
            job.commit(state)

    run_with_crashes(lambda job: script(job, 4 if rows else 3), tmp_path, [3, 5])
    assert sorted(rows[:ROWS]) == [*range(ROWS)]


class LazySampler:
    def __iter__(self):
        while True:
            yield int(torch.randint(ROWS, ()))


@pytest.mark.parametrize(
    ("case", "options", "message"),
    [
        ("workers augment", {}, "its workers draw random numbers"),
        ("stream augment", {}, "draws from an RNG that other code uses"),
        ("", {"sampler": LazySampler()}, "draws from an RNG that other code uses"),
        ("", {"num_workers": 2, "in_order": False}, "in_order=False"),
        ("own-state stateful persistent", {}, "the dataset in its persistent workers"),
    ],
)
def test_a_loader_that_cannot_be_exact_says_so_once(tmp_path, capfd, case, options, message):
    job, words = job_at(tmp_path, every=1), set(case.split())
    plain = DataLoader(Rows(words), **options) if options else make_loader(words)
    loader = make_accelerator(words).prepare(plain)
    state = job.restore({"loader": loader})
    for _ in zip(job.steps(4), loader, strict=False):
        torch.rand(1)
        job.commit(state)
    loader.base_dataloader._iterator = None  # That ends any persistent workers now.
    assert capfd.readouterr().err.count(message) == 1


def test_loaders_and_counts_that_the_job_cannot_see_are_reported(tmp_path, capfd):
    def script(job, with_accelerator):
        accelerator = make_accelerator(())
        loader = accelerator.prepare(make_loader(set()))
        next(batches := iter(loader))
        state = job.restore([accelerator] if with_accelerator else [loader])
        accelerator.prepare(make_loader(set()))
        for _ in zip(job.steps(2), batches, strict=False):
            with accelerator.accumulate():
                job.commit(state)

    script(job_at(tmp_path / "loader"), with_accelerator=False)
    assert "put the Accelerator in the tree" in capfd.readouterr().err
    run_with_crashes(functools.partial(script, with_accelerator=True), tmp_path / "all", [1])
    output = capfd.readouterr().err
    assert "an iterator that started before job.restore" in output
    assert "a loader was prepared after job.restore" in output


@pytest.mark.parametrize(
    "cases",
    [
        slow(
            ["alone epochs seedable scaler", "split augment sync-rng", "dispatch augment", "fsdp"]
        ),
        drill(["alone hook", "dispatch split epochs drop", "stream", "stream own-state stateful"]),
        drill(["stream shard python-noise epochs", "fsdp alone epochs", "persistent", "buckets"]),
        drill(["zero1", "zero2 alone epochs", "zero3 bf16"]),
    ],
    ids=lambda cases: cases[0],
)
def test_three_ranks_resume_exactly(tmp_path, cases):
    if "zero1" in cases and not importlib.util.find_spec("deepspeed"):
        pytest.skip("DeepSpeed is not installed")
    run_ranks(tmp_path, 3, workload("accelerate_ranks"), "exact", *cases)


@pytest.mark.drill
def test_other_ranks_continue_with_the_epochs_remaining_rows(tmp_path):
    cases = ["shuffled", "seedable split", "dispatch", "stream", "stream shard", "buckets"]
    for ranks, last_step in ((1, 2), (3, 4), (2, 5), (1, 20)):
        run_ranks(tmp_path, ranks, workload("accelerate_ranks"), str(last_step), *cases)
    output = "".join(log.read_text() for log in tmp_path.glob("output-*"))
    assert "a loader starts its epoch again, because" in output  # for the buckets
    assert "a loader repeats 4 rows" in output  # for the stream that every rank reads
    for case in cases[:4]:
        steps = [each for note in notes(tmp_path, case) for each in note["rows"].items()]
        rows = [row for _, its in sorted(steps, key=lambda each: int(each[0])) for row in its]
        assert sorted(rows[:ROWS]) == [*range(ROWS)], case


@pytest.mark.parametrize(
    ("case", "env"), [slow("augment", {"ACCELERATE_FIRST": 1}), drill("alone workers", {})]
)
def test_a_killed_rank_resumes_from_memory_while_accumulating(launcher, case, env):
    words = ("workers.per_node=3", "checkpoint.every=10", workload("accelerate_job"), case)
    run = launcher.start(*words, RANK_FAULTS="wait 1 10, kill 1 11", **env)
    folder = run.folder / "run"

    def recorded(kind):
        lines = [line for n in jsonl.segments(folder) for line in jsonl.read_events(folder, n)]
        return [line.entry for line in lines if isinstance(line.entry, kind)]

    run.until(lambda: recorded(entries.CheckpointStored))
    (run.folder / "notes/go").touch()
    run.finish()
    assert [each.source for each in recorded(entries.Resumed)] == ["memory"]
    assert [each["same"] for each in run.notes("end") if each["first"] in (10, 11)] == [True] * 3
    assert "could not be resumed" not in run.output
