"""Running a few of the doctor's checks, in a process of their own that a test has prepared."""

import json
import os
import subprocess
import sys

from harness import PATIENCE, environment

# Root may write anywhere and read any process, until it gives up its capabilities.
UNPRIVILEGED = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []

_PROGRAM = """
import json, os, resource, sys
from pathlib import Path
import msgspec
from elaunch.doctor.runner import CheckRunner
from elaunch.doctor.results import FoundDevices

def request(*overrides):
    from elaunch.config.compose import compose
    from elaunch.doctor.checklist import request_of
    return request_of(compose(list(overrides), []))

runner = CheckRunner(lambda result: print(json.dumps(msgspec.structs.asdict(result)), flush=True))

def run(*checks):
    return [runner.run(check) for check in checks][-1]
"""


def command(code):
    return [sys.executable, "-c", _PROGRAM + code]


def results(folder, code, before=(), **env):
    """What `code` reports through `run`, in order."""
    done = subprocess.run(
        [*before, *command(code)],
        cwd=folder,
        env=environment(folder, **env),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert (done.returncode, done.stderr) == (0, "")
    found = [json.loads(line) for line in done.stdout.splitlines()]
    assert all(bool(each["fix"]) == (each["status"] != "ok") for each in found)
    return found


def by_name(found):
    return {each["name"]: each for each in found}


def verdicts(found):
    return [(each["name"], each["status"]) for each in found]


def search_path(folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def tree(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
