"""`run.may_change` lets the named arguments change, and a refusal names those that did."""

import json
import shlex

import pytest

from elaunch.adapters import ownership
from elaunch.config import may_change, parsing, settings
from elaunch.config.experiment import differences, digest
from elaunch.protocol.errors import UsageError
from elaunch.protocol.plan import RunConfig
from elaunch.system.redaction import MASK


def facts(line):
    return {"script": '"train.py"', "arguments": json.dumps(shlex.split(line))}


def advised(found, given=()):
    return may_change.advice(found, given).partition("run.may_change=[")[2].removesuffix("]'")


@pytest.mark.parametrize(
    ("before", "after", "names"),
    [
        ("--steps 10 --lr 1", "--steps 20 --lr 1", "--steps"),
        ("--steps=10 data", "--steps 20 data", "--steps"),
        ("--steps 10 a.txt", "--steps 20 b.txt", "--steps,1"),
        ("steps=10 opt.lr=1 x=1", "++steps=20 opt.lr=2 x=1", "steps,opt.lr"),
        ("--set lr=1 steps=1", "--set lr=1 steps=2", "steps"),
        ("--n 10", "--steps 10 --n 10", "--steps"),
        ("--amp --n 1", "--n 1", "--amp"),
        ("data", "--verbose data --steps 5", "--verbose,--steps"),
        ("--sizes 1 2 --seed 0", "--sizes 1 2 3 --seed 0", "--sizes"),
        ("--files a b", "--files c", "--files"),
        ("--shift -1 -n10", "--shift -.5 -n20", "--shift,-n"),
        ("--steps-per-epoch 1 --steps 1", "--steps-per-epoch 2 --steps 1", "--steps-per-epoch"),
        ("--tag a --tag b", "--tag a --tag c", "--tag"),
        ("fit 10", "fit 20", "2"),
        ("--a 1 -- x", "--a 1 -- y", "1"),
    ],
)
def test_exactly_the_arguments_that_differ_are_advised_and_needed(before, after, names):
    found, listed = differences(facts(before), facts(after), {}), names.split(",")
    assert advised(found) == names
    assert not may_change.not_allowed(found, listed)
    assert not may_change.not_allowed(found, [name.lstrip("-") for name in listed])
    for name in listed:
        assert may_change.not_allowed(found, {*listed, "--other"} - {name}) == found


def test_the_advice_keeps_the_names_that_were_given():
    found = differences(facts("--lr 1 --steps 1"), facts("--lr 2 --steps 2"), {})
    assert advised(found, ["steps"]) == "steps,--lr"


def test_another_script_cannot_be_allowed():
    found = differences(facts("--n 1"), facts("--n 2") | {"script": '"other.py"'}, {})
    assert [each.key for each in may_change.not_allowed(found, ["script", "--n"])] == ["script"]
    assert may_change.advice(found, []) == ""


def test_a_recipe_setting_or_a_part_of_one_may_change():
    before = {"recipe.rate": "1", "recipe.opt": '{"lr": 1, "b": 1}'}
    after = {"recipe.rate": "2", "recipe.opt": '{"lr": 2, "b": 1}', "recipe.new": "0"}
    found = differences(before, after, {})
    assert advised(found) == "recipe.rate,recipe.opt.lr,recipe.new"
    left = may_change.not_allowed(found, ["recipe.opt", "recipe.rat", "recipe.new"])
    assert [each.key for each in left] == ["recipe.rate"]


def test_arguments_with_a_masked_secret_can_be_named_too():
    def masked(steps, secret):
        shown = json.dumps(["--key", MASK, "--steps", steps])
        return {"arguments": f"{shown} #{digest(steps + secret)}"}

    assert advised(differences(masked("1", "a"), masked("2", "a"), {})) == "--steps"
    assert advised(differences(masked("1", "a"), masked("1", "b"), {})) == "--key"


def test_a_frameworks_folder_follows_the_same_rule(tmp_path, monkeypatch):
    def claim(line, *names):
        monkeypatch.setattr(ownership, "_used", set())
        given = settings.Settings()
        limits = parsing.timeouts(given), parsing.checkpoint(given, "url")
        run = RunConfig("id", "run", 1, facts(line), *limits, may_change=names)
        ownership.claim(run, str(tmp_path), newest=1.0)

    monkeypatch.setenv("RANK", "0")
    claim("--max_steps 10")
    with pytest.raises(UsageError, match=r"run.may_change=\[--max_steps\]"):
        claim("--max_steps 20")
    claim("--max_steps 20", "--max_steps")
    claim("--max_steps 20")


def test_a_setting_after_the_script_is_called_misplaced():
    found = differences(facts("--steps 1"), facts("--steps 2 run.may_change=[--steps]"), {})
    assert "Settings go before the script: 'run.may_change=[--s" in may_change.advice(found, [])
    assert "To continue" not in may_change.advice(found, [])
    found = differences(facts("run.name=a"), facts("run.name=b"), {})
    assert "Settings go" not in may_change.advice(found, [])
