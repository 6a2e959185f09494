"""What elaunch needs of a stack is there, and what is missing is said."""

import importlib.metadata
import json
import re
import subprocess
import sys
import tomllib

import pytest

from elaunch import frameworks
from elaunch.system import packages
from elaunch.system.packages import install_hint
from harness import ROOT, elaunch

SURVEY = """
import json, sys
from elaunch.doctor.private_apis import survey
from elaunch.frameworks.private_apis import is_expected
found = survey(sys.argv[1] or None)
print(json.dumps([[api.name, is_expected(api), problem] for api, problem in found.items()]))
"""


@pytest.mark.core
@pytest.mark.slow
@pytest.mark.parametrize("framework", [*frameworks.NAMES, ""])
def test_each_private_api_attaches_on_the_versions_that_have_it(framework):
    output = subprocess.check_output([sys.executable, "-c", SURVEY, framework], text=True)
    found = json.loads(output)
    assert len(found) >= 5
    assert [(name, problem) for name, expected, problem in found if expected == bool(problem)] == []


@pytest.mark.slow
def test_a_missing_api_is_one_warning_for_all_ranks_and_attempts(launcher):
    (launcher.folder / "train.py").write_text(
        "import os, sys, torch.utils.data._utils.signal_handling as handling, elaunch\n"
        "del handling._set_worker_signal_handlers\n"
        "elaunch.init('torch')\n"
        "sys.exit(os.environ['TORCHELASTIC_RESTART_COUNT'] == '0')\n"
    )
    run = launcher.start("workers.per_node=2", "restart.max=1", "train.py").finish()
    assert len(run.blame()) == 1
    assert run.output.count("does not offer the signal handlers of DataLoader workers, so") == 1


@pytest.mark.slow
def test_the_doctor_lists_every_private_api(tmp_path):
    done = elaunch("doctor", "--private-apis", "--json", cwd=tmp_path)
    listed = " ".join(check["summary"] for check in json.loads(done.stdout)["checks"])
    for name in ("jax", "torch.distributed"):  # the build decides which APIs apply
        importlib.import_module(name)
    needed = [api for each in frameworks.every() for api in each.private_apis if api.applies()]
    assert [api.name for api in needed if api.name not in listed] == []
    assert "ray._private.node" in listed


def test_the_manual_lists_what_each_old_version_lacks():
    page = (ROOT / "docs/versions.md").read_text()
    for api in (api for each in frameworks.every() for api in each.private_apis if api.since):
        version = re.escape(".".join(map(str, api.since)))
        assert re.search(
            rf"^\| {api.framework} before {version} \| {api.name} \|", page, re.M | re.I
        )


@pytest.mark.parametrize("version", ["2.9.3", "2.54.1"])
def test_a_ray_without_tokens_is_refused_before_anything_is_written(tmp_path, version):
    metadata = tmp_path / f"ray-{version}.dist-info/METADATA"
    metadata.parent.mkdir()
    metadata.write_text(f"Name: ray\nVersion: {version}\n")
    (tmp_path / "train.py").touch()
    command = [sys.executable, "-m", "elaunch", "train.py"]  # so the folder comes first on the path
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2
    assert f"Ray {version} is too old" in done.stderr
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(("version", "noticed"), [("2.55.0", False), ("3.0.0.dev0", True)])
def test_an_untested_ray_gets_a_notice(monkeypatch, version, noticed):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version)
    assert bool(packages.check_ray()) == noticed


def test_the_declared_ranges_are_those_that_the_stacks_try():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    script = (ROOT / "tests/stacks/run").read_text()
    assert packages.RAY_REQUIREMENT in project["dependencies"]
    tried = [tuple(map(int, each)) for each in re.findall(r"ray==(\d+)\.(\d+)", script)]
    assert (min(tried), max(tried)) == (packages.OLDEST_RAY, packages.NEWEST_RAY)
    for name in frameworks.NAMES:
        oldest = re.search(rf"\[oldest\].*{name}==?(\d+\.\d+)", script)[1]
        assert project["optional-dependencies"][name] == [f"{name}>={oldest}"]


def test_the_command_for_a_missing_package_keeps_the_installed_frameworks():
    assert f"jax=={importlib.metadata.version('jax')}" in install_hint("jax-recipes").split()
