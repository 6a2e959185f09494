"""Composing settings from defaults, recipes and overrides."""

import codecs
import os
import re
import runpy

import pytest
import yaml

import elaunch as package
from elaunch.cli.command_line import parse
from elaunch.cli.main import SUBCOMMANDS
from elaunch.config import settings
from elaunch.config.compose import compose
from elaunch.launcher.request import request_for
from elaunch.protocol.errors import UsageError
from elaunch.protocol.text import parse_duration
from harness import ROOT, elaunch

GLOBAL = "# @package _global_\nworkers:\n  per_node: 3\nrecipe:\n  title: café\n  rate: 1e-3\n"


@pytest.fixture
def mine(tmp_path):
    def composed(content, *words, name="mine"):
        (tmp_path / "recipe").mkdir(exist_ok=True)
        data = content if isinstance(content, bytes) else content.encode()
        (tmp_path / f"recipe/{name}.yaml").write_bytes(data)
        return compose([f"+recipe={name}", *words], [tmp_path])

    return composed


def test_help_fits_a_screen_and_names_every_subcommand(tmp_path):
    shown = elaunch("--help", cwd=tmp_path).stdout
    assert len(shown.splitlines()) < 24
    assert max(map(len, shown.splitlines())) <= 80
    assert {*SUBCOMMANDS, "librispeech"} <= set(re.findall(r"\w+", shown))


@pytest.mark.parametrize("subcommand", [[], ["k8s"]])
def test_help_settings_lists_every_setting(tmp_path, subcommand):
    shown = elaunch(*subcommand, "--help-settings", cwd=tmp_path).stdout
    assert "librispeech" in shown
    for key, _ in settings.fields():
        assert key in shown
    assert "eval_every" in elaunch("+recipe=librispeech", "--help", cwd=tmp_path).stdout


def test_the_manuals_tables_are_those_of_the_typed_settings():
    rewritten = runpy.run_path(ROOT / "docs/write_settings.py")["rewritten"]
    manual = (ROOT / "docs/settings.md").read_text()
    assert manual == rewritten(manual), "run python docs/write_settings.py"
    assert [key for key, _ in settings.fields() if f"| `{key}` |" not in manual] == []
    assert rewritten(manual.replace("| `25s` |", "| `5s` |")) == manual


def test_version_and_cfg_start_nothing(tmp_path):
    assert elaunch("--version", cwd=tmp_path).stdout == f"elaunch {package.__version__}\n"
    words = ("+recipe=librispeech", "recipe.steps=7e0", "run.name=n-${recipe.size}", "--cfg", "job")
    shown = yaml.safe_load(elaunch(*words, cwd=tmp_path).stdout)
    assert (shown["recipe"]["steps"], shown["run"]["name"]) == (7, "n-tiny")
    assert os.listdir(tmp_path) == []


def test_all_after_the_script_is_the_scripts():
    line = parse(["a.b=1", "--config-dir=c", "train.py", "a.b=2", "--help"])
    assert (line.action, line.overrides) == ("run", ["a.b=1"])
    assert line.script == ["train.py", "a.b=2", "--help"]


@pytest.mark.parametrize(
    "text",
    ["/data/naïve (2)", "a,b", "007", "1e3", "true", "it's", "x=y", "a\\", "[1", "s3://b/k?x=1"],
)
def test_text_is_taken_as_typed(text):
    config = compose(["+recipe=librispeech", f"run.name={text}", f"recipe.mirror={text}"], [])
    assert config.settings.run.name == config.recipe.settings["mirror"] == text


@pytest.mark.parametrize(
    "saved",
    [
        GLOBAL.encode(),
        codecs.BOM_UTF8 + GLOBAL.encode(),
        GLOBAL.replace("\n", "\r\n").encode(),
        GLOBAL.encode("utf-16"),
        f"\n\n{GLOBAL.rstrip()}".encode(),
    ],
)
def test_a_recipe_reads_the_same_however_it_was_saved(mine, saved):
    config = mine(saved)
    assert config.settings.workers.per_node == 3
    assert config.recipe.settings == {"title": "café", "rate": 0.001}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (GLOBAL.encode("latin-1"), "line 5, is not UTF-8"),
        ("a:\n\tb: 1\n", "not valid YAML.*line 2"),
        ("a: 1\na: 2\n", "duplicate key a"),
        ("a: 1\nb:\xa02\n", "line 2, has a no-break space"),
        ("- 1\n", "not a list"),
        ("# @package _global_\nworkers: {per_nod: 2}\n", "Did you mean workers.per_node"),
        ("entry: {modul: x}\n", "bad `entry`"),
        ("rate=5\n", "not a single value"),
        ("a: !!bool maybe\n", "not valid YAML"),
        ("defaults: [{1: a}]\n", "`defaults` takes names"),
        ("a: " + "x" * 2**20, "over 1 MiB"),
    ],
    ids=range(11),
)
def test_a_bad_recipe_file_is_named(mine, content, message):
    with pytest.raises(UsageError, match=f"mine.yaml.*{message}"):
        mine(content)


def test_a_users_recipe_can_extend_or_shadow_a_packaged_one(mine):
    extended = mine("defaults: [librispeech, _self_]\nsize: small\n").recipe
    assert (extended.settings["size"], extended.entry.module.split(".")[-2]) == (
        "small",
        "with_torch",
    )
    assert mine("size: mine\n", name="librispeech").recipe.settings == {"size": "mine"}


def test_defaults_type_a_recipe_that_has_no_schema(mine):
    assert mine("rate: 0.1\n", "recipe.rate=1", "+recipe.new=x").recipe.settings["new"] == "x"
    with pytest.raises(UsageError, match=r"recipe\.rate=fast is not valid: it takes a number"):
        mine("rate: 0.1\n", "recipe.rate=fast")


def test_only_steps_may_change_within_an_experiment(tmp_path):
    def experiment(*words):
        config = compose(["+recipe=librispeech", f"recipe.cache={tmp_path}", *words], [])
        return request_for(config, [], [], "script").experiment

    assert experiment() == experiment("recipe.steps=9", "workers.per_node=3")
    assert experiment() != experiment("recipe.seed=1")
    one, other = (experiment(f"recipe.mirror=https://me:secret@host/?v={n}") for n in "12")
    assert one != other
    assert "secret" not in str(one)


def test_durations_and_cadences():
    assert [parse_duration(d) for d in (90, "90", "90s", "1m30s", "2H")] == [90, 90, 90, 90, 7200]
    for word, expected in {"5": (5, None), "5s": (None, 5), "auto": (None, None)}.items():
        cadence = compose([f"checkpoint.every={word}"], []).parsed.checkpoint
        assert (cadence.every.steps, cadence.every.seconds) == expected
