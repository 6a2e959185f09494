"""What a standby's set-up may do to files, and which changes make it stale."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from multiprocessing import shared_memory
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

from elaunch.frameworks.torch import device_memory
from elaunch.worker.standby_files import SetUpFiles


class Refused(BaseException):
    pass


@contextlib.contextmanager
def as_a_standby():
    def refuse(reason):
        raise Refused(reason)

    is_standby = [True]
    files = SetUpFiles(lambda: is_standby[0], refuse, os.path.abspath("made"))
    try:
        yield files
    finally:
        is_standby[0] = False
        files.stop()


@pytest.fixture(autouse=True)
def jobs_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("out").mkdir()
    Path("out/log").write_text("kept")
    Path("link").symlink_to("out/log")
    yield
    assert Path("out/log").read_text().startswith("kept")


def replace_atomically():
    Path("draft").write_text("new")
    Path("draft").replace("out/log")


HARMS = {
    "open": lambda: open("out/log", "w"),  # noqa: SIM115
    "bytes": lambda: os.open(b"out/../out/log", os.O_RDWR | os.O_TRUNC),
    "link": lambda: Path("link").write_text(""),
    "r+": lambda: open("out/log", "r+"),  # noqa: SIM115
    "truncate": lambda: os.truncate("out/log", 0),
    "unlink": lambda: Path("out/log").unlink(),
    "dir_fd": lambda: os.unlink("log", dir_fd=os.open("out", os.O_RDONLY)),
    "rmtree": lambda: shutil.rmtree("out", ignore_errors=True),
    "move": lambda: shutil.move("out", "old"),
    "replace": replace_atomically,
    "copy": lambda: shutil.copy(__file__, "out/log"),
    "memmap": lambda: np.memmap("out/log", mode="w+", shape=1),
    "torch.save": lambda: torch.save({}, "out/log"),
    "safetensors": lambda: safetensors.numpy.save_file({}, "out/log"),
    "rm": lambda: subprocess.run(["rm", "-rf", "log"], cwd="out"),
    "glob": lambda: os.system("true && rm out/*"),
    "redirection": lambda: subprocess.run("date 2>&1 > out/log", shell=True),
}


@pytest.mark.parametrize("harm", HARMS)
def test_harm_is_stopped_first_and_its_line_is_named(harm):
    named = r"/out(/log)?, at test_standby_files.py:\d+"
    with pytest.raises(Refused, match=named), as_a_standby():
        HARMS[harm]()


def test_a_set_up_may_append_lock_and_manage_files_of_its_own():
    Path("data.lock").touch()
    with as_a_standby() as files:
        with open("out/log", "a") as log, open("data.lock", "w"), open(os.devnull, "w"):
            log.write("more")
        with tempfile.TemporaryDirectory(dir=".") as folder:
            os.system(f"date > {folder}/made; date >> out/log; cp out/log {folder} >/dev/null")
        with tempfile.NamedTemporaryFile(dir="out"), tempfile.TemporaryFile():
            os.system("date | tee --append out/log >/dev/null")
        shared_memory.SharedMemory(create=True, size=9).unlink()
        for text in "ab":
            Path("draft").write_text(text)
            Path("draft").replace("own")
            Path("own").read_text()
        assert files.changed_file() is None


def test_what_one_rank_has_made_is_the_others_too():
    for _ in range(2):
        with as_a_standby():
            Path("hydra").mkdir(exist_ok=True)
            Path("hydra/config.yaml").write_text("")
    assert Path("hydra/config.yaml").exists()


def test_a_cache_is_exempt_unless_it_holds_the_project(monkeypatch, tmp_path):
    Path("cache").mkdir()
    Path("cache/entry").touch()
    monkeypatch.setenv("TORCH_HOME", "cache")
    monkeypatch.setenv("HF_HOME", str(tmp_path.parent))
    with as_a_standby():
        Path("cache/entry").unlink()
        with pytest.raises(Refused):
            Path("out/log").unlink()


@pytest.mark.parametrize("name", ["config.yaml", "missing.yaml", "helper.py"])
def test_a_change_of_what_the_set_up_has_read_is_noticed(name, monkeypatch):
    monkeypatch.syspath_prepend(os.getcwd())
    Path("config.yaml").write_text("a")
    Path("helper.py").write_text("a = 1")
    with as_a_standby() as files:
        Path("config.yaml").read_text()
        exec(compile("a = 1", "helper.py", "exec"), {})
        with contextlib.suppress(FileNotFoundError):
            Path("missing.yaml").read_text()
    assert files.changed_file() is None
    Path(name).write_text("b = 22")
    assert files.changed_file() == os.path.abspath(name)


@pytest.mark.parametrize("change", ["ln -sfn b link.yaml", "sleep 0.02; cp -p b a"])
def test_a_file_of_the_same_size_and_time_counts_as_changed(change):
    os.system("echo 1 > a; echo 2 > b; touch -r a b; ln -s a link.yaml")
    with as_a_standby() as files:
        Path("link.yaml").read_text()
    assert files.changed_file() is None
    os.system(change)
    assert files.changed_file() == os.path.abspath("link.yaml")


@pytest.mark.parametrize("name", ["local_options.py", "local_options/__init__.py", "out/more.py"])
def test_a_new_module_that_the_set_up_could_not_import_is_noticed(name, monkeypatch):
    monkeypatch.syspath_prepend(os.getcwd())
    with as_a_standby() as files:
        for module in ("local_options", "out.more"):
            with contextlib.suppress(ImportError):
                __import__(module)
    del sys.modules["out"]
    assert files.changed_file() is None
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).touch()
    assert files.changed_file() == os.path.abspath(name)


def test_only_storages_that_a_restore_fills_whole_are_freed():
    layer, flat = torch.nn.Linear(1024, 1024), torch.ones(1 << 20)
    allocate = device_memory.free_storages([*layer.state_dict().values(), layer.weight, flat[1:]])
    sizes = [each.untyped_storage().nbytes() for each in (layer.weight, layer.bias, flat)]
    assert sizes == [0, 4 << 10, 4 << 20]
    allocate()
    layer.load_state_dict({"weight": torch.eye(1024), "bias": torch.zeros(1024)})
    assert layer(flat[:1024]).sum() == 1024
