"""What a release has written opens whole in every later one. The files in stored/ never change."""

import collections
import json
import shutil
import typing

import jax
import numpy as np
import torch

import elaunch
from compare import bits
from elaunch.checkpoint.storage import open_folder
from elaunch.journal import rewinds
from elaunch.protocol import entries
from harness import ROOT, notes, run_ranks, workload
from harness import elaunch as command

STORED = ROOT / "tests/stored"


def version_1_tree():
    grid = torch.arange(6.0).reshape(2, 3)
    return {
        "arrays": [grid.T.bfloat16(), np.arange(3, dtype=">i2"), jax.random.key(7), grid, grid],
        "values": (None, True, 2**80, float("inf"), 0.1, 1j, b"\0", "é\udcff", np.float32(2)),
        "containers": {0: {1}, (1, "a"): collections.deque([1], 2), "0": collections.Counter("a")},
        "torch": [torch.float16, torch.device("cpu")],
    }


def test_a_version_1_save_loads():
    assert bits(elaunch.load(STORED / "save-v1")) == bits(version_1_tree())


def test_a_version_1_run_shows_its_status_and_resumes(tmp_path):
    shutil.copytree(STORED / "run-v1", tmp_path / "run")
    status = json.loads(command("status", "run", "--json", cwd=tmp_path).stdout)
    assert (status["state"], status["step"], status["world_size"]) == ("finished", 2, 2)
    assert [(each["kind"], each["ranks"]) for each in status["incidents"]] == [("crash", [1])]
    assert command("checkpoint", "verify", "run", cwd=tmp_path).returncode == 0

    run_ranks(tmp_path, 1, workload("jax_job"), 3, ELAUNCH_CHECKPOINT_URL="run/checkpoints")
    assert (
        notes(tmp_path, "restored")[0]["digest"]
        == "1300c9f7cbb9d606cc87e92904c574f64849cb86ceedfe10fafc18f96b12e469"
    )
    assert [note["step"] for note in notes(tmp_path, "step")] == [2]


def test_the_tags_of_journal_entries_are_those_that_were_released():
    tags = {kind.__struct_config__.tag for kind in typing.get_args(entries.Entry)}
    assert tags >= {
        *("Launched", "AttemptStarted", "RanksStarted", "Resumed", "Stored", "Snapshotting"),
        *("Membership", "Worked", "Incident", "Suspected", "Moved", "Skipped", "Restarting"),
        *("Notice", "Progress", "Measured", "Phased", "Sampled", "Ended"),
    }


def test_a_version_1_rewind_is_read():
    (rewound,) = rewinds.history(open_folder(STORED / "rewinds-v1"), "0123456789ab")
    assert rewound == entries.Rewound(1, 2, 2, "command", 1, (3,), (5, 6), (5, 6))
    assert rewinds.unfinished(open_folder(STORED / "rewinds-v1")) is None
