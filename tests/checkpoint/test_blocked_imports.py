"""A script may block a framework's import by setting its entry in sys.modules to None."""

import subprocess
import sys

from harness import environment

SCRIPT = """
import random, sys
sys.modules["torch"] = sys.modules["jax"] = None
import elaunch
elaunch.save({"stream": random.Random(1)}, "saved")
print(elaunch.load("saved", {"stream": random.Random(2)})["stream"].random())
print(random.Random(1).random())
"""


def test_an_object_is_saved_and_filled_with_both_frameworks_blocked(tmp_path):
    command, env = [sys.executable, "-c", SCRIPT], environment(tmp_path)
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    restored, expected = done.stdout.split()
    assert restored == expected
