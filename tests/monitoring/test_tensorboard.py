"""TensorBoard's own two readers show just the steps that stand."""

import math
import os
import subprocess
import sys

import pytest
from msgspec.structs import replace
from receivers import LAUNCHED, python_reader, rust_server, tell, warnings_of

from elaunch.monitoring import tensorboard
from elaunch.monitoring.dispatcher import Monitoring, MonitoringConfig
from elaunch.protocol.entries import Resumed, StepMetrics
from harness import PATIENCE, wait_for


def launch(folder, *told, launched=LAUNCHED):
    monitoring = Monitoring(MonitoringConfig(tensorboard=str(folder)), folder, 3600)
    tell(monitoring, launched, *told)
    monitoring.close(PATIENCE)
    return warnings_of(monitoring)


def resumed(attempt, step):
    return Resumed(attempt, step, "memory", None, None)


def losses(attempt, *steps):
    return [StepMetrics(attempt, step, {"loss": attempt}) for step in steps]


def shown(folder):
    with python_reader(folder) as read:
        return read()


@pytest.mark.parametrize("reader", [python_reader, rust_server])
def test_what_a_rollback_undid_does_not_show(tmp_path, reader):
    folder = tmp_path / "board"
    evals = [StepMetrics(0, 10, {"eval": 1}), StepMetrics(0, 30, {"eval": 2, "late": 3})]
    launch(folder, *losses(0, 5, 10), evals[0], *losses(0, 20, 21, 30), evals[1])
    with reader(folder) as read:

        def comes_to(expected):
            wait_for(lambda: read() == expected, lambda: read())

        first = [(5, 0), (10, 0), (20, 0)]
        rare = {"eval": [(10, 1), (30, 2)], "late": [(30, 3)]}
        comes_to({"loss": [*first, (21, 0), (30, 0)], **rare})
        # No new point falls on or before an undone one, and two tags never come again.
        second = [resumed(1, 20), *losses(1, 25, 40, 41), resumed(2, 40), *losses(2, 45)]
        launch(folder, *second)
        standing = {"loss": [*first, (25, 1), (40, 1), (45, 2)], "eval": [(10, 1)]}
        comes_to(standing)
    with reader(folder) as read:  # one that comes later reads it all at once
        comes_to(standing)
        launch(folder, *losses(3, 7))  # it restored nothing
        comes_to({"loss": [(7, 3)]})


def test_odd_names_and_values_are_kept_within_bounds(tmp_path):
    odd = {'<b>"é"\n': 0.5, "huge": -1e300, "nan": None, "": 1, "x" * 201: 1}
    many = {f"m{number}": 1 for number in range(tensorboard.MOST_TAGS)}
    assert launch(tmp_path, StepMetrics(0, 1 << 40, odd), StepMetrics(0, 1 << 41, many)) == []
    found = shown(tmp_path)
    assert (found['<b>"é"\n'], found["huge"]) == ([(1 << 40, 0.5)], [(1 << 40, -math.inf)])
    assert math.isnan(found["nan"][0][1])
    assert len(found) == tensorboard.MOST_TAGS
    assert not found.keys() & {"", "x" * 201}


def test_runs_that_share_a_folder_and_a_name_keep_apart_and_within_it(tmp_path):
    for run_id, step in (("a", 9), ("b", 3)):
        launched = replace(LAUNCHED, run_id=run_id, name="/../sweep/seed=1")
        launch(tmp_path, *losses(0, step), launched=launched)
    assert shown(tmp_path / "sweep/seed=1/a") == {"loss": [(9, 0)]}
    assert shown(tmp_path / "sweep/seed=1/b") == {"loss": [(3, 0)]}


def test_a_folder_that_cannot_be_written_gets_one_warning(tmp_path):
    (tmp_path / "demo").touch()
    (warning,) = launch(tmp_path, *losses(0, 1, 2, 3))
    assert warning.endswith("have gaps: not a directory")


FULL_DISK = """
import resource, signal, sys
from pathlib import Path
from elaunch.monitoring.tensorboard import _Points, _Purge, _Writer

def fails(item):
    try:
        writer.write(item)
    except OSError:
        return True

signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
writer = _Writer(Path(sys.argv[1]))
for item in (_Purge(1, 0), _Points(1, 1, {"loss": 0}), _Points(1, 2, {"loss": 0})):
    writer.write(item)
(file,) = Path(sys.argv[1]).glob("events*")
resource.setrlimit(resource.RLIMIT_FSIZE, (file.stat().st_size + 20, -1))
assert fails(_Purge(2, 2))
resource.setrlimit(resource.RLIMIT_FSIZE, (0, -1))
assert all(fails(_Points(2, step, {"loss": 1})) for step in (3, 4, 5))
resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
writer.write(_Points(3, 6, {"loss": 1}))
"""


@pytest.mark.parametrize("reader", [python_reader, rust_server])
def test_a_purge_that_a_full_disk_tore_is_made_up_for(tmp_path, reader):
    folder = tmp_path / "board"
    subprocess.run([sys.executable, "-B", "-c", FULL_DISK, folder], check=True)
    assert len(list(folder.glob("events*"))) == 2
    with reader(folder) as read:
        wait_for(lambda: read() == {"loss": [(1, 0), (6, 1)]}, read)


def test_a_disk_that_hangs_loses_points_but_no_purge(tmp_path):
    launch(tmp_path, *losses(0, 1, 2))
    tags = tmp_path / "demo/id0" / tensorboard.TAGS_FILE
    tags.rename(kept := tmp_path / "tags")
    os.mkfifo(tags)  # opening it waits for a writer
    monitoring = Monitoring(MonitoringConfig(tensorboard=str(tmp_path)), tmp_path, 3600)
    flood = losses(1, *range(3, tensorboard.MOST_WAITING + 10))
    tell(monitoring, LAUNCHED, resumed(1, 2), *flood, resumed(2, 1))
    (warning,) = warnings_of(monitoring)
    assert warning.endswith("the disk is too far behind")
    tags.write_bytes(kept.read_bytes())
    monitoring.close(PATIENCE)
    assert shown(tmp_path) == {"loss": [(1, 0)]}
