"""A run with `checkpoint.init_from` starts at step 0, from another run's weights."""

import numpy as np
import pytest

import elaunch
from harness import elaunch as command
from harness import workload

SOURCE = ("checkpoint.init_from=source", "checkpoint.init_keys=count")


@pytest.fixture(autouse=True)
def source(tmp_path):
    elaunch.save({"count": np.full(4, 100), "other": 1}, tmp_path / "source")


def test_a_restart_initializes_again_until_the_run_has_a_checkpoint(launcher):
    job = ("workers.per_node=2", "snapshot.memory=0", "checkpoint.every=4", workload("counter_job"))
    run = launcher.start(*SOURCE, *job, 7, RANK_FAULTS="kill 0 2 0,kill 0 5 1").finish()
    steps = [note["step"] for note in run.notes("step") if note["rank"] == 0]
    assert steps == [0, 1, 0, 1, 2, 3, 4, 4, 5, 6]
    assert elaunch.load(run.folder / "run/checkpoints")["count"].tolist() == [107] * 4
    line = "started at step 0 with count from source (checkpoint.init_from)"
    assert run.output.count(line) == 2
    assert line in command("status", "run", cwd=run.folder).stdout
    assert run.status()["init_from"] == {"url": str(run.folder / "source"), "keys": ["count"]}


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("elaunch.init('jax').restore({'count': np.zeros(3)})", "count: stored int64[4], wanted"),
        ("list(elaunch.init('jax').steps(3))", "did not call job.restore before job.steps"),
        ("print('trained')", "the script never called job.restore"),
    ],
    ids=["mismatch", "no restore", "no API"],
)
def test_a_script_that_cannot_use_the_source_exits_2(launcher, script, message):
    (launcher.folder / "tune.py").write_text(f"import elaunch, numpy as np\n{script}")
    output = launcher.start(*SOURCE, "tune.py").finish(2).output
    assert message in output
    assert "Traceback" not in output


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("checkpoint.init_from=nowhere", "checkpoint.init_from: there is no checkpoint at"),
        ("checkpoint.url=source", "checkpoint.init_from lies in"),
        ("checkpoint.start_from=source", "set only one of these"),
        ("checkpoint.init_keys=[]", "checkpoint.init_keys=[] is not valid"),
    ],
)
def test_bad_settings_are_refused_before_the_script_starts(launcher, setting, message):
    run = launcher.start(*SOURCE, setting, workload("counter_job"), 1).finish(2)
    assert message in run.output


@pytest.mark.slow
def test_a_run_folder_of_another_world_size_is_a_source(launcher):
    job = workload("weighted_job")
    first = launcher.start("run.dir=first", "workers.per_node=2", job, STEPS=3).finish()
    weights = first.notes("end")[0]["weights"]
    stay = "for step in job.steps(1):\n    job.commit(state)\n"
    (launcher.folder / "tune.py").write_text(
        "import elaunch, torch\n"
        "from torch.distributed.fsdp import fully_shard\n"
        "job = elaunch.init('torch')\n"
        "model = fully_shard(torch.nn.Linear(8, 1, dtype=torch.float64))\n"
        f"state = job.restore({{'model': model}})\n{stay}"
    )
    launcher.start("checkpoint.init_from=first", "workers.per_node=3", "tune.py").finish()
    stored = elaunch.load(launcher.folder / "run/checkpoints/step-00000001")
    assert stored["model"]["weight"][0].tolist() == weights


@pytest.mark.slow
def test_bf16_weights_fill_a_sharded_fp32_model(launcher):
    import torch

    weights = {"weight": torch.arange(15.0).reshape(5, 3).bfloat16()}
    elaunch.save({"model": weights}, launcher.folder / "half")
    (launcher.folder / "tune.py").write_text(
        "import elaunch, torch\n"
        "from torch.distributed.fsdp import fully_shard\n"
        "job = elaunch.init('torch')\n"
        "model = fully_shard(torch.nn.Linear(3, 5, bias=False))\n"
        "job.restore({'model': model})\n"
        "torch.testing.assert_close(model.weight.full_tensor(), torch.arange(15.0).view(5, 3))\n"
    )
    run = launcher.start("checkpoint.init_from=half", "workers.per_node=2", "tune.py").finish()
    assert run.output.count("converted 1 array from bfloat16 to float32") == 1


def test_start_from_suggests_init_from_for_a_checkpoint_that_no_job_stored(launcher):
    run = launcher.start("checkpoint.start_from=source", workload("counter_job"), 1).finish(1)
    assert "use checkpoint.init_from instead" in run.output
