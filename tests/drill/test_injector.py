"""The drill's code in a rank: its imports, and its guess at state that is not committed."""

import random
import subprocess
import sys

import pytest
import torch

import elaunch
from elaunch.drill.injector import unsaved_variables


@pytest.mark.parametrize(
    ("forgotten", "named"),
    [
        (None, []),
        ("optimizer", ["optimizer (SGD)"]),
        ("scheduler", ["scheduler (StepLR)"]),
        ("streams", ["noise (Generator)", "order (Random)"]),
    ],
)
def test_only_what_is_left_out_is_named(forgotten, named):
    layer = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(layer.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    noise, order = torch.Generator(), random.Random()
    state = {"model": torch.nn.Sequential(layer), "optimizer": optimizer, "scheduler": scheduler}
    state["streams"] = [elaunch.PerRank(noise), order]
    state.pop(forgotten, None)
    assert unsaved_variables(sys._getframe(), state) == named


def test_a_rank_imports_neither_the_launcher_nor_a_framework_for_the_injector():
    code = "import sys, elaunch.drill.injector; print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not imported & {"elaunch.launcher", "elaunch.journal", "ray", "hydra", "torch", "jax"}
