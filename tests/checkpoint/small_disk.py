"""Runs a script beside a real file system of a given size."""

import os
import subprocess
import sys

import pytest

from harness import PATIENCE, ROOT, environment


def run_with_small_disk(folder, size, script, **env):
    """The script runs in `folder`, where `disk` is a tmpfs that lasts as long as the script."""
    mount = f'mkdir disk && mount -t tmpfs -o size={size} none disk || exit 77; exec "$@"'
    command = ["unshare", "-rm", "sh", "-c", mount, "sh", sys.executable, "-c", script]
    paths = [ROOT / "tests/checkpoint", ROOT / "tests", os.environ.get("PYTHONPATH")]
    env = environment(folder, PYTHONPATH=":".join(map(str, filter(None, paths))), **env)
    done = subprocess.run(
        command, cwd=folder, env=env, capture_output=True, text=True, timeout=2 * PATIENCE
    )
    if done.returncode == 77 or done.stderr.startswith("unshare:"):
        pytest.skip("this user may not mount a tmpfs")
    return done
