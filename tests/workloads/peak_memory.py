"""`URL CASE...`: the peak memory, in MiB, that saving and loading 256 MiB add to the state's."""

import json
import re
import sys
from pathlib import Path

import jax
import pytest
import torch

import elaunch
from elaunch.checkpoint.export import export
from elaunch.checkpoint.storage import open_folder
from elaunch.frameworks.jax import arrays as jax_arrays
from elaunch.frameworks.torch import arrays as torch_arrays


def peak():
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def added_by(action):
    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    action()
    return peak() - before


def measure(case, url, side):
    table_mib = side * side * 4 / 2**20
    table = (
        jax.numpy.ones((side, side)).block_until_ready()
        if "jax" in case
        else torch.ones(side, side)
    )
    state = table.T if case == "transposed" else table
    if case == "control":
        return [added_by(table.clone)]
    if case == "optimizer":
        weights = table.bfloat16()
        state = torch.optim.SGD([weights], momentum=0.9)
        state.state[weights]["momentum_buffer"] = table
    saving = added_by(lambda: elaunch.save(state, url))
    if case == "export":
        return [added_by(lambda: export(open_folder(url), "", Path(url, "export.safetensors")))]
    # A JAX array cannot be filled in place, so the loaded one is new state.
    return [saving, added_by(lambda: elaunch.load(url, state)) - table_mib * ("jax" in case)]


results = {}
for case in sys.argv[2:]:
    with pytest.MonkeyPatch.context() as patch:
        if case.endswith("device"):  # the path that an accelerator's arrays take
            patch.setattr(torch_arrays, "on_host", lambda _: False)
            patch.setattr(jax_arrays, "on_host", lambda _: False)
        measure(case, f"{sys.argv[1]}/table", 64)  # imports and compilers are no part of the cost
        results[case] = measure(case, f"{sys.argv[1]}/table", 8192)
print(json.dumps(results))
