"""Recipes, overrides and causes files that are huge, contain themselves, or expand without end."""

import json
import subprocess

import pytest

from elaunch.cli import sweep
from elaunch.cli.command_line import parse
from elaunch.config import cause_files, limits
from elaunch.config.compose import compose, to_yaml
from elaunch.launcher.request import request_for
from elaunch.protocol import plan
from elaunch.protocol.errors import UsageError


@pytest.fixture
def composed(tmp_path):
    def compose_files(mine, *words, **others):
        (tmp_path / "recipe").mkdir(exist_ok=True)
        for name, text in {"mine": mine, **others}.items():
            (tmp_path / f"recipe/{name}.yaml").write_text(text)
        return compose(["+recipe=mine", *words], [tmp_path])

    return compose_files


@pytest.fixture
def few_interpolations(monkeypatch):
    """Reaching the real limit takes seconds."""
    monkeypatch.setattr(limits, "MAX_INTERPOLATIONS", 500)


def levels(first, later, count=30):
    """Keys a0, a1 and so on. In a value, THIS is its own key and LAST the one before."""
    values = [first, *[later] * (count - 1)]
    return "".join(
        f"a{n}: {value.replace('THIS', f'a{n}').replace('LAST', f'a{n - 1}')}\n"
        for n, value in enumerate(values)
    )


def nested(depth):
    return "{a: " * depth + "1" + "}" * depth


ALIASES = levels("&THIS [1]", "&THIS [*LAST, *LAST]")
YAML = {
    "aliases": (ALIASES, "more than 50,000 values"),
    "merge keys": (levels("&THIS {x: 1}", "&THIS {<<: [*LAST, *LAST]}"), "50,000 values"),
    "aliases of a text": (f"a: &a {'x' * 5000}\nb: [{'*a,' * 900}]", "4,000,000 characters"),
    "an anchor in itself": ("a: &a [1, {b: *a}]", "alias inside the anchor"),
    "a merge of itself": ("a: &a {<<: *a}", "alias inside the anchor"),
    "one level too many": (nested(65), "more than 64 levels"),
    "too deep to parse": ("- " * 2000, "more than 64 levels"),
    "deep by aliases": (levels("&THIS [1]", "&THIS [*LAST]", 70), "more than 64 levels"),
}


@pytest.mark.parametrize("case", YAML)
def test_yaml_over_a_limit_is_refused_in_any_file(composed, tmp_path, case):
    text, reason = YAML[case]
    with pytest.raises(UsageError, match=f"mine.yaml: .*{reason}"):
        composed(text)
    with pytest.raises(UsageError, match=f"base.yaml: .*{reason}"):
        composed("defaults: [base]", base=text)
    with pytest.raises(UsageError, match=f"base.yaml: .*{reason}"):
        cause_files.load(tmp_path / "recipe/base.yaml")


INTERPOLATIONS = {
    "doubling": (levels("x", "${.LAST}${.LAST}"), "500 interpolations"),
    "doubling nothing": (levels("''", "${.LAST}${.LAST}"), "500 interpolations"),
    "lists": (levels("[1]", "['${..LAST}', '${..LAST}']"), "500 interpolations"),
    "a resolver": (levels("x", "${oc.select:recipe.LAST}" * 2), "500 interpolations"),
    "a long text": (f"a: {'x' * 20_000}\nb: {'${.a}' * 300}", "4,000,000 characters"),
    "a long list": (f"a: [{'1,' * 600}]\nb: {'${.a}' * 100}", "50,000 values"),
    "YAML in a text": (f"a: ${{oc.create:${{.b}}}}\nb: {json.dumps(ALIASES)}", "50,000 values"),
    "itself": ("a: ${.a}", "Recursive interpolation"),
    "each other's parents": ("a: {x: '${..b}'}\nb: {y: '${..a}'}", "refer to each other"),
    "itself by a resolver": ("a: ${oc.select:recipe.a}", "refer to each other"),
    "deep": (f"a: {nested(40)}\nb: {nested(40).replace('1', repr('${recipe.a}'))}", "64 levels"),
}


@pytest.mark.parametrize("case", INTERPOLATIONS)
def test_interpolations_over_a_limit_are_refused(composed, few_interpolations, case):
    text, reason = INTERPOLATIONS[case]
    with pytest.raises(UsageError, match=f"mine.yaml: .*{reason}"):
        composed(text)


DOUBLING = [f"+recipe.a{n + 1}=${{.a{n}}}${{.a{n}}}" for n in range(30)]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (DOUBLING, r"^recipe\.a\d+: .*500 interpolations"),
        ([*DOUBLING, "+recipe.a30.b=1"], r"^recipe\.a30.*500 interpolations"),
        (["+recipe.b=" + "[" * 600 + "]" * 600], r"^recipe\.b: .*64 levels"),
        (["+recipe" + ".b" * 600 + "=1"], r"^recipe\.b\.b.*64 levels"),
    ],
    ids=range(4),
)
def test_overrides_over_a_limit_are_refused(composed, few_interpolations, words, message):
    with pytest.raises(UsageError, match=message):
        composed("a0: x", *words)


def test_a_sweep_refuses_a_value_that_is_too_deep():
    with pytest.raises(UsageError, match="64 levels"):
        sweep.trials_of(parse(["--multirun", "+recipe.b=1," + "[" * 600 + "]" * 600]))


@pytest.mark.parametrize("length", [1, 2, 7])
def test_a_cycle_of_defaults_is_spelled_out(composed, length):
    files = {f"f{n}": f"defaults: [f{(n + 1) % length}, _self_]" for n in range(length)}
    cycle = " -> ".join(f"recipe/{name}.yaml" for name in [*files, "f0"])
    with pytest.raises(UsageError, match=f"mine.yaml: .*in itself: {cycle}\\. "):
        composed("defaults: [f0]", **files)


@pytest.mark.parametrize(("entries", "count"), [("NEXT", 400), ("NEXT@a, NEXT@b", 30)])
def test_defaults_include_only_so_many_files(composed, entries, count):
    files = {f"f{n}": f"defaults: [{entries}]".replace("NEXT", f"f{n + 1}") for n in range(count)}
    with pytest.raises(UsageError, match=r"mine\.yaml: `defaults` includes more than 256 files"):
        composed("defaults: [f0]", **files, **{f"f{count}": "x: 1"})


def test_a_file_counts_each_time_that_it_is_included(composed):
    entries = ", ".join(f"base@copy{n}" for n in range(100))
    with pytest.raises(UsageError, match=r"mine\.yaml: .*50,000 values"):
        composed(f"defaults: [{entries}]", base=f"a: [{'1,' * 600}]")


def test_ordinary_anchors_interpolations_and_defaults_work(composed):
    text = """
defaults: [base@one, base@two, optional absent: x, unused: null, _self_]
adam: &adam {rate: 1e-3, betas: [0.9, 0.99]}
slow: {<<: *adam, rate: 1e-4}
same: *adam
copy: ${.slow}
name: ${.one.size}-${oc.select:recipe.none,x}-${recipe.copy.betas[1]}
keys: ${oc.dict.keys:recipe.adam}
made: "${oc.create:'{a: &a [1], b: *a}'}"
"""
    adam = {"rate": 0.001, "betas": [0.9, 0.99]}
    assert composed(text, base="size: 3").recipe.settings == {
        "one": {"size": 3},
        "two": {"size": 3},
        "adam": adam,
        "slow": adam | {"rate": 0.0001},
        "same": adam,
        "copy": adam | {"rate": 0.0001},
        "name": "3-x-0.99",
        "keys": ["rate", "betas"],
        "made": {"a": [1], "b": [1]},
    }


def test_the_deepest_recipe_and_a_long_chain_of_merges_work(composed):
    assert to_yaml(composed(nested(64), "run.name=x").settings).count(" a:") == 64
    chain = levels("&THIS {x: 1}", "&THIS {<<: *LAST, y: THIS}", 80)
    assert composed(chain).recipe.settings["a79"] == {"x": 1, "y": "a79"}


def test_causes_can_share_words_by_an_anchor(tmp_path):
    (file := tmp_path / "causes.yaml").write_text(
        "- {name: down, contains: &words [link down], advice: &fix Check the cable.}\n"
        "- {name: up, contains: link up, cleared_by: *words, advice: *fix}\n"
    )
    second = cause_files.load(file)[1]
    assert (second.cleared_by, second.advice) == (("link down",), "Check the cable.")


def test_a_recipe_may_fill_its_variable_and_no_more(composed):
    def variables(length):
        config = composed(f"entry: {{module: json}}\nseed: 1\nnotes: {'x' * length}")
        return request_for(config, [], [], "script").variables

    most = 131_056 - len(json.dumps({"seed": 1, "notes": ""}))
    fitting = variables(most)[plan.RECIPE_VARIABLE]
    subprocess.run(["/bin/true"], env={plan.RECIPE_VARIABLE: fitting}, check=True)
    with pytest.raises(UsageError, match=r"mine\.yaml: .*131,057 bytes.*largest is recipe\.notes"):
        variables(most + 1)
