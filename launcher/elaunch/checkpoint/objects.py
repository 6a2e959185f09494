"""Objects that hand out their state and take it back: modules, optimizers, generators."""

import random
from typing import Any

import numpy as np

from elaunch.checkpoint import plugins
from elaunch.checkpoint.plugins import Stateful, has_state_dict


def stateful(value: Any) -> Stateful | None:
    if isinstance(value, type):
        return None
    for plugin in plugins.imported():
        if known := plugin.stateful(value):
            return known
    if has_state_dict(value):
        return Stateful(value.state_dict, value.load_state_dict)
    match value:
        case random.Random():
            return Stateful(value.getstate, value.setstate)
        case np.random.Generator():
            source = value.bit_generator
            return Stateful(lambda: source.state, lambda state: setattr(source, "state", state))
        case np.random.RandomState():
            return Stateful(lambda: value.get_state(legacy=False), value.set_state)
    return None
