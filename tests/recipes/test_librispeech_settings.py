"""The checks that run before anything is started, and the corpus that the settings choose."""

import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import yaml

from elaunch import UsageError
from elaunch.recipes.librispeech.settings import Settings
from elaunch.recipes.librispeech.sizes import SIZES
from elaunch.recipes.librispeech.sources import introduce, prepare_corpus
from elaunch.recipes.librispeech.synthetic import write_speaker

DEFAULTS = yaml.safe_load(
    (Path(__file__).parents[2] / "configs/recipe/librispeech.yaml").read_text()
)


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def settings(**changes):
    return msgspec.convert(DEFAULTS | changes, Settings)


@pytest.mark.parametrize("data", [None, "mini", "train-clean-100"])
def test_good_settings_pass_and_create_nothing(tmp_path, data):
    settings(data=data).check()
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("name", SIZES)
def test_a_setting_replaces_only_its_own_part_of_the_size(name):
    size = settings(size=name, batch_size=3).resolved_size()
    assert (size.batch_size, size.learning_rate) == (3, SIZES[name].learning_rate)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"steps": 0}, "recipe.steps must be a positive number, not 0"),
        ({"batch_size": -1}, "recipe.batch_size must be a positive"),
        ({"learning_rate": float("nan")}, "recipe.learning_rate must be a positive"),
        ({"seed": -1}, "recipe.seed must be zero or more"),
        ({"data": "train-clean100"}, "Did you mean recipe.data=train-clean-100"),
        ({"data": "Mini"}, "Did you mean recipe.data=mini"),
        ({"data": "no/such/folder"}, "no folder or named set 'no/such/folder'"),
        ({"data": ""}, "recipe.data is empty"),
        ({"data": "empty"}, "empty holds no LibriSpeech data"),
        ({"data": "file"}, "file is a file"),
        ({"cache": "file/cache"}, "file is not a writable folder.*recipe.cache="),
        ({"optimizer": "shampoo"}, "only in JAX. Add recipe.framework=jax"),
        ({"mirror": "example.org"}, "recipe.mirror must be"),
    ],
)
def test_a_bad_setting_is_refused_with_its_cause(changes, message):
    Path("empty").mkdir()
    Path("file").touch()
    with pytest.raises(UsageError, match=message):
        settings(**changes).check()


@pytest.mark.parametrize(
    ("framework", "package", "extra", "other"),
    [("torch", "torch", "librispeech", "jax"), ("jax", "flax", "jax-recipes", "torch")],
)
def test_only_the_chosen_framework_must_be_installed(monkeypatch, framework, package, extra, other):
    monkeypatch.setitem(sys.modules, package, None)
    settings(framework=other).check()
    with pytest.raises(UsageError, match=rf"needs {package}\. .*'elaunch\[{extra}\]'"):
        settings(framework=framework).check()


def test_the_cache_follows_the_setting_then_xdg_then_home(tmp_path, monkeypatch):
    assert settings(cache="/scratch").cache_folder() == Path("/scratch/librispeech")
    assert settings().cache_folder() == tmp_path / "cache/elaunch/librispeech"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert settings().cache_folder() == Path.home() / ".cache/elaunch/librispeech"


def test_too_few_utterances_for_a_batch_are_refused(tmp_path):
    write_speaker(tmp_path / "tree/train", speaker=1, utterances=3)
    with pytest.raises(UsageError, match=r"3 training .* batch of 8.*recipe\.batch_size=3"):
        prepare_corpus(settings(data="tree"))


def test_a_named_set_that_is_in_the_cache_needs_no_server(tmp_path):
    tree = settings().cache_folder() / "LibriSpeech"
    for split, utterances in {"train-clean-5": 2, "dev-clean-2": 1, "train-clean-100": 3}.items():
        write_speaker(tree / split, speaker=1, utterances=utterances)
    nowhere = (tmp_path / "no-mirror").as_uri()
    corpus = prepare_corpus(settings(data="mini", batch_size=2, mirror=nowhere))
    assert (len(corpus.train), list(corpus.held_out)) == (2, ["dev-clean-2"])


def test_the_user_is_told_of_synthetic_data_and_of_a_missing_held_out_split(tmp_path):
    write_speaker(tmp_path / "tree/train", speaker=1, utterances=3)
    own = settings(data="tree", batch_size=3)
    corpus = prepare_corpus(own)
    assert "nothing is held out" in introduce(own, corpus)
    assert "synthetic" not in introduce(own, corpus)
    assert "synthetic" in introduce(settings(), corpus)
    assert "recipe.data=mini run.name=librispeech-mini" in introduce(settings(), corpus)


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        (["settings"], ["numpy", "torch", "jax"]),
        (["sources", "batches", "evaluation"], ["torch", "jax"]),
    ],
)
def test_the_settings_need_no_numpy_and_the_data_pipeline_no_framework(modules, unwanted):
    imports = "; ".join(f"import elaunch.recipes.librispeech.{module}" for module in modules)
    program = f"{imports}; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not set(unwanted) & set(loaded)
