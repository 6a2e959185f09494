"""A run that is resumed anyway goes on with the settings that it is given."""

import subprocess
import sys

import pytest

import elaunch
from elaunch.recipes.librispeech.synthetic import write_speaker
from harness import environment

# With no launcher, nothing refuses the change, as with run.resume=always.
TWO_STARTS = """
import importlib, json, os, sys
from elaunch.config.compose import compose
from elaunch.protocol.plan import RECIPE_VARIABLE

OWN = {"librispeech": ["recipe.data=train"], "albert": ["recipe.loader_workers=0"]}
for name in sys.argv[1:]:
    os.environ["ELAUNCH_CHECKPOINT_URL"] = name
    small = [f"+recipe={name}", "recipe.cache=cache", "recipe.batch_size=2", "recipe.eval_sample=1"]
    small += OWN.get(name, [])
    for change in (["recipe.steps=1"], ["recipe.steps=2", "recipe.weight_decay=0.5"]):
        recipe = compose(small + change, []).recipe
        os.environ[RECIPE_VARIABLE] = json.dumps(recipe.settings)
        importlib.import_module(recipe.entry.module).main()
"""


@pytest.mark.drill
def test_the_torch_recipes_take_a_new_weight_decay(tmp_path):
    write_speaker(tmp_path / "train", speaker=1, utterances=2)
    wanted = {"albert": [0.5, 0.0], "fsdp": [0.5, 0.0], "librispeech": [0.5]}
    command = [sys.executable, "-c", TWO_STARTS, *wanted]
    done = subprocess.run(
        command, cwd=tmp_path, env=environment(tmp_path), capture_output=True, text=True
    )
    assert done.stderr.count("resumed from step 1") == len(wanted), done.stderr
    for name, decays in wanted.items():
        groups = elaunch.load(tmp_path / name, subtree="optimizer/param_groups")
        assert [group["weight_decay"] for group in groups] == decays, name
