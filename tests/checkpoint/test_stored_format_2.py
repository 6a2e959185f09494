"""Checkpoints of format 2 open whole in every later release. The files in stored/ never change."""

import collections
import decimal
import shutil

import equinox
import jax.numpy as jnp
import numpy as np
import torch
from jobs import job_at
from threads import on_ranks
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import elaunch
from compare import bits
from harness import ROOT

STORED = ROOT / "tests/stored"

elaunch.register_type(decimal.Decimal, str, from_state=decimal.Decimal)


def saved_tree():
    return {
        "sparse": torch.eye(2).to_sparse(),
        "subclass": TwoTensor(torch.ones(2), torch.zeros(2)),
        "registered": decimal.Decimal("0.1"),
        "defaults": collections.defaultdict(list, a=[1]),
        "function": equinox.nn.Lambda(jnp.tanh),
    }


def two_stages(folder, steps):
    """All of its arithmetic is exact. Each stage's tree changes at the first step."""

    def as_rank(group):
        job, name = job_at(folder, group=group), f"layer{group.rank}"
        layer, seen = nn.Linear(2, 1), []
        for parameter in layer.parameters():
            nn.init.constant_(parameter, group.rank)
        model = nn.ModuleDict({name: layer})
        optimizer = torch.optim.SGD([layer.weight], lr=0.5, momentum=0.5)
        state = job.restore({"model": model, "optimizer": optimizer, f"seen{group.rank}": seen})
        for step in job.steps(steps):
            if step == 0:
                optimizer.add_param_group({"params": [layer.bias]})
                layer.register_buffer("steps", torch.zeros(()))
                layer.eval()
            layer(torch.full((2,), step + 1.0)).sum().backward()
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()
            layer.steps += 1
            seen.append(np.full(1, step))
            job.commit(state)
        return bits([model.state_dict(), layer.training, seen])

    return on_ranks(2, as_rank)


def test_a_save_loads():
    loaded = elaunch.load(STORED / "save-v2")
    assert bits(loaded.pop("sparse").to_dense()) == bits(torch.eye(2))
    subclass = loaded.pop("subclass")
    assert bits([subclass.a, subclass.b]) == bits([torch.ones(2), torch.zeros(2)])
    assert loaded["defaults"].default_factory is list
    plain = {"registered": decimal.Decimal("0.1"), "defaults": {"a": [1]}, "function": {"fn": None}}
    assert loaded == plain
    assert elaunch.load(STORED / "save-v2", saved_tree())["function"].fn is jnp.tanh


def test_a_job_of_two_stages_resumes_between_its_optimizer_steps(tmp_path, capsys):
    shutil.copytree(STORED / "job-v2", tmp_path / "stored")
    assert two_stages(tmp_path / "stored", 6) == two_stages(tmp_path / "undisturbed", 6)
    assert "resumed from step 3" in capsys.readouterr().err
