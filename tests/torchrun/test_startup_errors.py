"""A script that cannot start at all says why once, and is not started again."""

import pytest

from harness import elaunch

PARSER = "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument('--rate')\n"


@pytest.mark.parametrize(
    ("code", "message", "exit_code"),
    [
        ("def broken(:\n", "invalid syntax", 1),
        ("import json, no_such_package\n", "No module named 'no_such_package'", 1),
        (f"{PARSER}parser.parse_args()\n", "unrecognized arguments: --rat3", 2),
    ],
    ids=["syntax", "import", "usage"],
)
def test_the_message_is_shown_once_and_no_restart_is_spent(launcher, code, message, exit_code):
    (launcher.folder / "train.py").write_text(code)
    run = launcher.start("--nproc-per-node=3", "--max-restarts=9", "train.py", "--rat3")
    (incident,) = run.finish(exit_code).status()["incidents"]
    assert run.output.count(message) == 1, run.output
    assert message in incident["evidence"]


def test_an_import_that_fails_on_one_rank_only_is_retried_and_no_rank_goes_unheard(launcher):
    (launcher.folder / "train.py").write_text(
        "import os, sys, time\n"
        "print('the same words', file=sys.stderr)\n"
        "open('spoke-' + os.environ['RANK'], 'w').close()\n"
        "if (os.environ['RANK'], os.environ['TORCHELASTIC_RESTART_COUNT']) == ('1', '0'):\n"
        "    while not os.path.exists('spoke-0'): time.sleep(0.01)\n"
        "    raise ImportError('a stale file handle')\n"
    )
    run = launcher.start("--nproc-per-node=2", "--max-restarts=1", "train.py").finish()
    assert run.blame() == [("crash", [1], None)]
    assert run.output.count("the same words\n") == 4


def test_a_scripts_help_needs_no_run(tmp_path):
    (tmp_path / "train.py").write_text(
        f"import os; os.environ['RANK']\n{PARSER}parser.parse_args()"
    )
    done = elaunch("--nproc-per-node=8", "train.py", "--help", cwd=tmp_path)
    assert (done.returncode, done.stdout.count("usage: train.py"), done.stderr) == (0, 1, "")
    assert not (tmp_path / "runs").exists()
