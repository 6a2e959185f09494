"""A store that is full, or that vanishes, costs as little work as possible."""

import errno
import os
import shutil

import msgspec
import pytest
from jobs import checkpoints_at, context_at, require_whole, state_at, store
from small_disk import run_with_small_disk

import elaunch
from elaunch.checkpoint import fencing, step_folders
from elaunch.checkpoint.errors import Superseded
from elaunch.checkpoint.group import Group
from elaunch.checkpoint.pruning import Pruner, RetentionPolicy
from elaunch.checkpoint.storage import LocalStore, open_folder
from elaunch.system.status_page import StatusPage
from elaunch.worker.job import Job
from elaunch.worker.link import AgentLink

MIB = 1 << 20
FULL = "is full, so old checkpoints are removed"
JOB = """
import os, pathlib, sys
import elaunch
from cluster.nodes import LONG_SILENCE, Nodes, recorded
from elaunch.protocol.entries import CheckpointStored
from harness import Launcher, workload

nodes, memory = int(os.environ["NODES"]), os.environ["MEMORY"]
words = ["checkpoint.url=disk", "checkpoint.every=2", f"snapshot.memory={memory}"]
words += [f"workers.per_node={2 // nodes}", workload("counter_job"), 12]
with Launcher(pathlib.Path.cwd()) as launcher:
    if nodes == 1:
        runs = [launcher.start(*words)]
    else:
        job = Nodes(launcher, "--nnodes=2", LONG_SILENCE, *words)
        runs = [job.start(0), job.start(1)]
    print([run.finish().output for run in runs][0], file=sys.stderr)
stored = recorded(pathlib.Path("run"), CheckpointStored)
print([each.step for each in stored], {each.stall is not None for each in stored})
print(set(elaunch.load("disk")["count"].tolist()))
"""


def committed(url):
    return step_folders.committed_steps(open_folder(url))


@pytest.fixture
def quota(tmp_path, monkeypatch):
    """Refuses to write a file of this pattern once there is data in this many step folders."""

    def limit(folders, pattern=".safetensors"):
        def write(self, path, batches):
            used = {str(file.parent) for file in tmp_path.glob("step-*/*.safetensors")}
            if pattern in path and len(used | {os.path.dirname(path)}) > folders:
                raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
            unlimited(self, path, batches)

        monkeypatch.setattr(LocalStore, "write", write)

    unlimited = LocalStore.write
    return limit


def test_with_room_for_three_and_a_half_every_save_succeeds(tmp_path):
    script = (
        "import glob, elaunch, jobs\n"
        "jobs.store(jobs.checkpoints_at('disk'), *range(1, 8), size=1 << 18)\n"
        "print([jobs.require_whole(elaunch.load(it)) for it in sorted(glob.glob('disk/step-*'))])"
    )
    done = run_with_small_disk(tmp_path, 7 * MIB // 2, script)
    assert done.stdout == "[5, 6, 7]\n", done.stderr
    assert (done.stderr.count(FULL), "not stored" in done.stderr) == (1, False)


@pytest.mark.parametrize(
    ("nodes", "memory"),
    [
        (1, "auto"),
        pytest.param(1, "0", marks=pytest.mark.slow),
        pytest.param(2, "auto", marks=pytest.mark.slow),
    ],
    ids=["uploader", "ranks", "two uploaders"],
)
def test_a_job_on_a_small_disk_stores_every_checkpoint(tmp_path, nodes, memory):
    done = run_with_small_disk(tmp_path, 10 * MIB, JOB, NODES=nodes, MEMORY=memory, SIZE=MIB // 2)
    assert done.stdout == f"[2, 4, 6, 8, 10, 12] {{{memory == 'auto'}}}\n{{12}}\n", done.stderr
    assert (done.stderr.count(FULL), "not stored" in done.stderr) == (1, False)


@pytest.mark.parametrize("pattern", [".safetensors", "manifest.json"])
def test_a_quota_removes_the_oldest_but_never_the_last(tmp_path, quota, capsys, pattern):
    writer = checkpoints_at(tmp_path)
    store(writer, 1, 2, 3)
    quota(3, pattern)
    store(writer, 4)
    assert committed(tmp_path) == [2, 3, 4]
    quota(1, pattern)
    store(writer, 5)
    assert [each.name for each in tmp_path.glob("step-*")] == ["step-00000004"]
    warnings = capsys.readouterr().err
    assert "Disk quota exceeded; training goes on" in warnings
    assert "needs room for two checkpoints" in warnings


def test_the_checkpoint_that_is_left_is_a_good_one(tmp_path, quota):
    writer = checkpoints_at(tmp_path)
    store(writer, 1, 2, 3)
    (file,) = tmp_path.glob("step-00000003/*.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    quota(1)
    store(writer, 4)
    assert committed(tmp_path) == [2, 3]
    assert require_whole(elaunch.load(tmp_path / "step-00000002")) == 2


def test_abandoned_files_go_first_and_chosen_checkpoints_never(tmp_path, quota, capsys):
    writer = checkpoints_at(tmp_path, keep_every=10, keep_best="loss")
    for step, loss in [(10, 2.0), (11, 1.0), (12, 3.0), (13, 3.0)]:
        store(writer, step, loss=loss)
    (tmp_path / "step-00000014").mkdir()
    (tmp_path / "step-00000014/g1-a0-s0-r0-0.safetensors").write_text("killed")
    quota(5)
    store(writer, 15, loss=3.0)
    assert FULL not in capsys.readouterr().err
    quota(1)
    store(writer, 16, loss=3.0)
    assert committed(tmp_path) == [10, 11, 15]
    assert "are never removed to make room" in capsys.readouterr().err


def test_a_job_that_is_fenced_off_makes_no_room(tmp_path):
    store(checkpoints_at(tmp_path), 1, 2, 3)
    root = open_folder(tmp_path)
    fencing.claim_generation(root)
    with pytest.raises(Superseded):
        Pruner(root, RetentionPolicy()).make_room(step_folders.SaveId(1, 0, 4), 4, attempt=0)
    assert committed(tmp_path) == [1, 2, 3]


def test_a_save_after_the_folder_vanished_warns_and_can_still_be_fenced_off(tmp_path, capsys):
    writer = checkpoints_at(tmp_path / "store")
    store(writer, 1)
    shutil.rmtree(tmp_path / "store")
    store(writer, 2, 3)
    assert committed(tmp_path / "store") == [2, 3]
    assert capsys.readouterr().err.count("was removed or unmounted during the run") == 1
    checkpoints_at(tmp_path / "store")
    with pytest.raises(Superseded):
        store(writer, 4)


def test_a_save_whose_files_vanished_is_not_committed(tmp_path, monkeypatch, capsys):
    def write_and_vanish(self, path, batches):
        write(self, path, batches)
        if path.endswith(".safetensors"):
            shutil.rmtree(tmp_path / "store")

    writer, write = checkpoints_at(tmp_path / "store"), LocalStore.write
    monkeypatch.setattr(LocalStore, "write", write_and_vanish)
    writer.store(1, state_at(1), {}, required=False)
    assert committed(tmp_path / "store") == []
    assert "was written, but cannot be found" in capsys.readouterr().err


def test_an_orbax_export_to_a_full_disk_fails_with_one_line_and_leaves_nothing(tmp_path):
    pytest.importorskip("orbax.checkpoint")
    script = (
        "import os, elaunch, jax, numpy as np\n"
        "from elaunch.cli.checkpoint import main\n"
        "rest = {'numbers': [*range(40)], 'text': ['a', 'b'], 'keys': [jax.random.key(0)] * 3}\n"
        "elaunch.save({'a': np.random.rand(1 << 16), **rest}, 'ours')\n"
        "print(main('export ours disk/out --format orbax'.split()), os.listdir('disk'))"
    )
    done = run_with_small_disk(tmp_path, 16 << 10, script)
    assert done.stdout == "1 []\n", done.stderr
    assert len(done.stderr.splitlines()) == 1, done.stderr


def commit_losses(url, losses, on_spike, **given):
    context = msgspec.structs.replace(context_at(url, every=10, **given), on_spike=on_spike)
    job = Job(context, Group(), "cpu", AgentLink(StatusPage()))
    job.restore(state_at(0))
    for step in job.steps(len(losses)):
        job.commit(state_at(step + 1), loss=losses[step])


def test_a_full_store_keeps_the_step_from_before_a_spike(tmp_path, quota):
    quota(3)
    commit_losses(tmp_path, [1.0] * 45 + [1e3] * 55, "warn")
    assert committed(tmp_path) == [40, 90, 100]


def test_a_blip_keeps_no_step_once_it_is_gone(tmp_path):
    losses = [1.0] * 48 + [1e3] * 4 + [1.0] * 8
    commit_losses(tmp_path, losses[:50], "warn", keep=1)
    assert committed(tmp_path) == [40, 50]
    commit_losses(tmp_path, losses, "warn", keep=1)
    assert committed(tmp_path) == [60]


def test_the_step_that_a_rollback_might_need_gives_way_in_a_full_store(tmp_path, quota):
    quota(2)
    commit_losses(tmp_path, [1.0] * 50, "rollback", keep=1)
    assert committed(tmp_path) == [40, 50]
