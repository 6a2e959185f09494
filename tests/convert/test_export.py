"""`elaunch checkpoint export --format`, read back by each format's own library."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict

import elaunch
from compare import bits

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

FOLDER_FORMATS = ["sharded-safetensors", "dcp", "orbax"]


def gpt2():
    config = transformers.GPT2Config(
        n_layer=1, n_head=1, n_embd=8, n_positions=8, vocab_size=16, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config).eval()


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_transformers_loads_shards_that_replace_its_own_weights(command):
    model = gpt2()
    gpt2().save_pretrained("hf")
    elaunch.save({"model": model}, "ours")
    line = "export ours hf --subtree model --format sharded-safetensors --shard-size"
    assert "--force" in command.refuses(f"{line} 1KB")
    assert "is not a size" in command.refuses(f"{line} big --force")
    command(f"{line} 1KB --force")
    command(f"{line} 3KB --force")
    assert sorted(name for name in os.listdir("hf") if "config" not in name) == [
        "model-00001-of-00002.safetensors",
        "model-00002-of-00002.safetensors",
        "model.safetensors.index.json",
    ]
    loaded = transformers.GPT2LMHeadModel.from_pretrained("hf")
    assert bits(loaded.state_dict()) == bits(model.state_dict())


def test_dcp_loads_an_export(command):
    def state(number):
        rest = [torch.tensor(number), torch.ones(0), (torch.full([2], number).bfloat16(),)]
        return {"model": gpt2().state_dict(), "rest": rest, "betas": (number, 0.5), "step": number}

    stored, loaded = state(1), state(2)
    elaunch.save(stored, "ours")
    command("export ours theirs --format dcp")
    for tree in (stored, loaded):
        tree["rest"][2] = list(tree["rest"][2])
    dcp.load(loaded, checkpoint_id="theirs", no_dist=True)
    assert bits(loaded) == bits(stored)


def test_an_optimizer_goes_to_dcp_by_name_and_comes_back(command):
    def trained():
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        optimizer = torch.optim.Adam([{"params": model[n].parameters()} for n in (1, 0)])
        model(torch.randn(3, 2)).square().sum().backward()
        optimizer.step()
        return {"model": model, "optimizer": optimizer}

    def by_name(live):
        return dict(zip(live, get_state_dict(*live.values()), strict=True))

    stored, theirs, ours = trained(), by_name(trained()), trained()
    elaunch.save(stored, "ours")
    command("export ours theirs --format dcp")
    dcp.load(theirs, checkpoint_id="theirs", no_dist=True)
    assert bits(theirs) == bits(by_name(stored))
    command("import theirs again")
    elaunch.load("again", ours)
    assert bits(by_name(ours)["optimizer"]["state"]) == bits(theirs["optimizer"]["state"])


def test_orbax_restores_an_export(command, tmp_path):
    def state(seed):
        params = {"w": jax.random.normal(jax.random.key(seed), (4, 3), jnp.bfloat16)}
        moments = optax.adam(0.1).init(params)
        return {"key": jax.random.key(seed), "opt": moments, "params": params, "step": seed}

    elaunch.save(state(1), "ours")
    command("export ours theirs --format orbax")
    with ocp.StandardCheckpointer() as checkpointer:
        assert bits(checkpointer.restore(tmp_path / "theirs", state(2))) == bits(state(1))


def test_what_orbax_cannot_hold_is_reported(command):
    elaunch.save({"w": torch.ones(2).bfloat16(), "raw": b"x", "empty": np.ones(0)}, "ours")
    assert "such as raw, empty" in command("export ours theirs --format orbax")


@pytest.mark.parametrize("kind", FOLDER_FORMATS)
def test_an_export_can_be_imported_again(command, kind):
    model, fresh = gpt2(), gpt2()
    model.lm_head.weight = torch.nn.Parameter(torch.randn(16, 8))
    fresh.lm_head.weight = torch.nn.Parameter(torch.randn(16, 8))
    elaunch.save({"model": model}, "ours")
    command(f"export ours deep/theirs --format {kind} --subtree model")
    command("import deep/theirs again")
    assert bits(elaunch.load("again", fresh).state_dict()) == bits(model.state_dict())


@pytest.mark.parametrize("kind", FOLDER_FORMATS)
def test_a_failed_export_leaves_the_earlier_one(command, kind):
    elaunch.save({"a": np.ones(9), "b": np.ones(9)}, "ours")
    line = f"export ours theirs --format {kind}"
    command(line)
    assert "--force" in command.refuses(line)
    command(f"{line} --force")
    earlier = contents("theirs")
    (file,) = Path("ours").glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"!")
    assert "fails its checksum" in command(f"{line} --force", code=1)
    assert contents("theirs") == earlier
    assert sorted(os.listdir()) == ["ours", "theirs"]


@pytest.mark.parametrize("kind", FOLDER_FORMATS)
def test_a_dtype_that_the_format_lacks_is_refused(command, kind):
    elaunch.save({"names": np.array(["a"])}, "ours")
    assert "has no <U1 for names" in command.refuses(f"export ours theirs --format {kind}")


@pytest.mark.parametrize("kind", ["dcp", "orbax"])
def test_force_never_deletes_other_files(command, kind):
    elaunch.save({"w": np.ones(2)}, "ours")
    assert "holds other files" in command.refuses(f"export ours . --format {kind} --force")


def test_safetensors_needs_no_framework(command):
    elaunch.save({"w": torch.ones(2).bfloat16()}, "ours")
    script = (
        "import sys; sys.modules.update(torch=None, jax=None, ml_dtypes=None)\n"
        "from elaunch.cli.checkpoint import main\n"
        "assert main('export ours hf --format sharded-safetensors'.split()) == 0\n"
        "assert main('import hf again'.split()) == 0\n"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert elaunch.load("again", {"w": torch.zeros(2).bfloat16()})["w"].tolist() == [1, 1]


@pytest.mark.parametrize("output", ["hf", "hf/model.safetensors"])
def test_one_file_replaces_shards_only_with_force(command, output):
    elaunch.save({"a": np.ones(9), "b": np.ones(9)}, "ours")
    command("export ours hf --format sharded-safetensors --shard-size 80B")
    Path("hf/config.json").touch()
    assert "--force" in command.refuses(f"export ours {output}")
    assert "is a safetensors file" not in command(f"export ours {output} --force")
    assert sorted(os.listdir("hf")) == ["config.json", "model.safetensors"]


def test_a_misleading_file_name_gets_a_notice(command):
    elaunch.save({"w": np.ones(2)}, "ours")
    assert "out.pt is a safetensors file" in command("export ours out.pt")
