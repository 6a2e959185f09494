"""Which changes to a recipe make another experiment, now and in later releases."""

import json

import msgspec
import pytest

import elaunch
from elaunch.checkpoint import manifest, step_folders
from elaunch.checkpoint.storage import open_folder
from elaunch.config import recipes
from elaunch.config.compose import compose
from elaunch.config.experiment import differences
from elaunch.launcher.request import request_for
from elaunch.launcher.resume import take_over
from elaunch.protocol.errors import UsageError
from harness import ROOT

FIRST_RELEASED = json.loads((ROOT / "tests/stored/recipe-experiments.json").read_text())
SCHEMA = """from dataclasses import dataclass
@dataclass
class Before:
    rate: float
@dataclass
class After(Before):
    dropout: float = 0.0
"""


@pytest.fixture
def request_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "growing_schema.py").write_text(SCHEMA)
    (tmp_path / "recipe").mkdir()

    def request(schema, lines, *words):
        entry = f"entry: {{module: growing_schema, schema: 'growing_schema:{schema}'}}\n"
        (tmp_path / "recipe/mine.yaml").write_text(entry + lines)
        return request_for(compose(["+recipe=mine", *words], [tmp_path]), [], [], "script")

    return request


@pytest.fixture
def old_run(request_of):
    """Has stored step 4, from before the recipe had `dropout`."""
    request = request_of("Before", "rate: 0.1\n")
    folder = open_folder(request.checkpoint.url) / step_folders.step_name(4)
    elaunch.save({"count": 4}, folder.path)
    origin = manifest.Origin("old", 1, 0, 1, request.experiment, {})
    stored = msgspec.structs.replace(manifest.read(folder), step=4, origin=origin)
    folder.replace(manifest.NAME, manifest.encode(stored))


@pytest.mark.parametrize("lines", ["rate: 0.1\ndropout: 0.0\n", "rate: 0.1\n"])
def test_a_setting_added_later_resumes_at_its_default(old_run, request_of, lines):
    takeover = take_over(request_of("After", lines))
    assert (takeover.run_id, takeover.step, takeover.notices) == ("old", 4, [])


@pytest.mark.parametrize(
    ("lines", "words", "difference"),
    [
        ("rate: 0.1\ndropout: 0.0\n", ["recipe.dropout=0.5"], "recipe.dropout: was 0.0, is 0.5"),
        ("rate: 0.1\ndropout: 0.5\n", [], "recipe.dropout: was 0.0, is 0.5"),
        ("rate: 0.2\ndropout: 0.0\n", [], "recipe.rate: was 0.1, is 0.2"),
    ],
)
def test_any_other_value_is_another_experiment(old_run, request_of, lines, words, difference):
    with pytest.raises(UsageError, match=f"another experiment:\n  {difference}\nGive"):
        take_over(request_of("After", lines, *words))


@pytest.mark.parametrize("name", recipes.available([]))
def test_a_packaged_recipe_resumes_the_runs_of_its_first_release(name, tmp_path, monkeypatch):
    """If this fails for a new setting, give that its YAML file's default in the schema too."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    request = request_for(compose([f"+recipe={name}"], []), [], [], "script")
    assert differences(FIRST_RELEASED[name], request.experiment, request.defaults) == []


@pytest.fixture
def fsdp_request(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return lambda *words: request_for(compose(["+recipe=fsdp", *words], []), [], [], "script")


def test_a_setting_that_may_change_is_compared_between_nodes_but_not_launches(fsdp_request):
    plain, split = (fsdp_request("workers.per_node=2", f"recipe.tensor_ranks={n}") for n in (1, 2))
    assert differences(plain.experiment, split.experiment, split.defaults) == []
    assert [it.key for it in differences(plain.fixed, split.fixed, {})] == ["recipe.tensor_ranks"]


def test_only_a_recipes_own_settings_may_change(tmp_path):
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe/mine.yaml").write_text("entry: {may_change: [stage]}\nstages: 1\n")
    with pytest.raises(UsageError, match=r"entry\.may_change names stage, .*stages"):
        recipes.check(compose(["+recipe=mine"], [tmp_path]).recipe)


def test_a_job_runs_only_on_the_node_counts_that_its_recipe_accepts(fsdp_request):
    job = ("workers.per_node=2", "recipe.pipeline_stages=4", "nodes.endpoint=127.0.0.1")
    request = fsdp_request(*job, "nodes.max=7", "recipe.batch_size=2")
    assert request.nodes.allowed == (2, 4)  # six nodes would have three shards for two rows
    assert "only these node counts: 2, 4. It cannot use 7" in request.notices[-1]
    with pytest.raises(UsageError, match="a multiple of 4 ranks, and the job would have 6"):
        fsdp_request(*job, "nodes.min=3", "nodes.max=3")
