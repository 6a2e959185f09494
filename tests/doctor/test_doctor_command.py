"""`elaunch doctor` as a whole, with its real launches."""

import json
import signal
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from check_harness import by_name, results, search_path

from harness import ELAUNCH, elaunch


def python_without(folder, *missing):
    """This environment, as if those packages had never been installed."""
    venv.create(folder, symlinks=True)
    site = next(folder.glob("lib/python*/site-packages"))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(missing):
            (site / entry.name).symlink_to(entry)
    (folder / "bin/py-spy").symlink_to(Path(sys.executable).with_name("py-spy"))
    return folder / "bin/python"


@pytest.fixture
def temp(tmp_path):
    (tmp_path / "temp").mkdir()
    return tmp_path / "temp"


@pytest.mark.parametrize(
    ("word", "complaint"),
    [
        ("train.py", "not train.py"),
        ("--url=s3://key:hunter2-secret@bucket", "takes only --json"),
        ("checkpoint.ulr=x", "Did you mean checkpoint.url?"),
        ("run.dir=s3://bucket/run", "must be a folder"),
    ],
)
def test_bad_usage_is_refused_before_any_check(tmp_path, word, complaint):
    done = elaunch("doctor", word, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert complaint in done.stderr
    assert "hunter2" not in done.stderr


@pytest.mark.slow
def test_with_a_broken_framework_the_rest_is_still_tried(launcher, temp):
    python = python_without(launcher.folder / "venv", "torch", "jax")
    (launcher.folder / "broken").mkdir()
    (launcher.folder / "broken/jax.py").write_text(
        "import os; raise ImportError('\\x1b[2J refused ' + os.environ['HF_TOKEN'])"
    )
    variables = {"PYTHONPATH": search_path(launcher.folder / "broken"), "TMPDIR": temp}
    variables |= {"HF_TOKEN": "hf_hunter2secret", "PET_NNODES": "2"}
    doctor = launcher.run([python, "-m", "elaunch", "doctor"], **variables).finish(1)
    lines = [" ".join(line.split()) for line in doctor.output.splitlines()]
    assert "✓ torch not installed" in lines
    broken = lines.index("✗ jax the check failed: ImportError: \\x1b[2J refused ***")
    assert lines[broken + 1].startswith("fix: ")
    assert lines[-3].startswith("✓ launch two ranks started and reached each other")
    assert lines[-1].endswith(", 1 failure")
    assert (list(temp.iterdir()), doctor.alive()) == ([], [])
    assert not (launcher.folder / "runs").exists()


@pytest.mark.slow
def test_ctrl_c_during_the_launch_leaves_nothing(launcher, temp):
    python = python_without(launcher.folder / "venv", "torch", "jax")
    doctor = launcher.run([python, "-m", "elaunch", "doctor"], TMPDIR=temp)
    (supervisor, *_) = doctor.until(lambda: doctor.named("elaunch.supervisor.main"))
    node_dir = Path(supervisor.cwd())
    assert "neither torch nor JAX" in doctor.output  # lines come as the checks finish
    assert list(temp.iterdir())
    doctor.process.send_signal(signal.SIGINT)
    doctor.finish(130)
    assert (list(temp.iterdir()), node_dir.exists(), doctor.alive()) == ([], False, [])
    assert "Traceback" not in doctor.output


@pytest.mark.slow
def test_both_frameworks_add_up_through_the_launcher(launcher, temp):
    doctor = launcher.run([ELAUNCH, "doctor", "--json"], TMPDIR=temp).finish()
    told = json.loads(doctor.output)
    checks = by_name(told["checks"])
    assert told["status"] in ("ok", "warning")
    for name in ("torch-collective", "jax-collective"):
        assert checks[name]["status"] == "ok"
        assert "summed a vector" in checks[name]["summary"]
    assert (list(temp.iterdir()), doctor.alive()) == ([], [])


@pytest.mark.drill
@pytest.mark.parametrize(("present", "missing"), [("torch", "jax"), ("jax", "torch")])
def test_one_framework_is_enough(launcher, present, missing):
    python = python_without(launcher.folder / "venv", missing)
    doctor = launcher.run([python, "-m", "elaunch", "doctor", "--json"]).finish()
    checks = by_name(json.loads(doctor.output)["checks"])
    assert (checks[missing]["status"], checks[missing]["summary"]) == ("ok", "not installed")
    assert [name for name in checks if "collective" in name] == [f"{present}-collective"]


@pytest.mark.drill
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("socket.socket.recv = lambda *_: b'\\7'", "should be"),
        ("socket.create_connection = lambda *_: os.abort()", "SIGABRT"),
    ],
)
def test_a_wrong_sum_or_a_dying_rank_is_a_failure(tmp_path, fault, words):
    (tmp_path / "sitecustomize.py").write_text(
        f"import os, socket\nif os.environ.get('RANK') == '1':\n    {fault}\n"
    )
    code = """
from elaunch.config.compose import compose
from elaunch.doctor import collective
run(collective.check(None, 0, compose(["restart.warm=false"], []).settings))
"""
    (result,) = results(tmp_path, code, PYTHONPATH=search_path(tmp_path))
    assert (result["status"], words in result["summary"]) == ("failure", True), result
