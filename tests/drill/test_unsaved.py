"""The hint at what a script has left out of its state."""

import random
import sys

import pytest
import torch

import elaunch
from elaunch.drill.unsaved_state import unsaved_variables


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
