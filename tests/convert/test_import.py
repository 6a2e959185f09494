"""`elaunch checkpoint import`, on files that each format's own library wrote."""

import argparse
import fractions
import os
import pickle
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import fsspec
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import psutil
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers
from flax import nnx
from torch._subclasses import FakeTensorMode

import elaunch
from compare import bits
from harness import elaunch as run_command

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

WRITERS = {
    "safetensors": safetensors.torch.save_file,
    "torch.save": torch.save,
    "legacy": lambda tree, path: torch.save(tree, path, _use_new_zipfile_serialization=False),
    "DCP": lambda tree, path: dcp.save(tree, checkpoint_id=path, no_dist=True),
}


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("made-by-pickle",)


def weights():
    return {
        "a.bf16": torch.randn(3, 5).bfloat16(),
        "b.chunks": torch.arange(1_100_000, dtype=torch.int32).reshape(11, -1),
        "c.empty": torch.ones(0, 3),
        "d.flag": torch.tensor([True, False, True]),
        "e.scalar": torch.tensor(2.5, dtype=torch.float64),
    }


def network():
    return torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))


def trained():
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 2)).square().sum().backward()
    optimizer.step()
    return model, optimizer


def llama():
    config = transformers.LlamaConfig(
        num_hidden_layers=2, num_attention_heads=1, hidden_size=8, intermediate_size=8
    )
    config.vocab_size = 16
    return transformers.LlamaForCausalLM(config).bfloat16()


def save_orbax(tree, path, **options):
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)) as checkpointer:
        chunked = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=64), tree)
        checkpointer.save(Path(path).resolve(), ocp.args.PyTreeSave(tree, chunked))


def truncate(path):
    os.truncate(path, os.path.getsize(path) - 100)


@pytest.mark.parametrize("kind", WRITERS)
def test_a_format_is_recognized_by_its_contents_and_keeps_every_bit(command, kind):
    tree = weights()
    WRITERS[kind](tree, "theirs.txt")
    output = command("import theirs.txt ours --subtree model")
    assert ("unpickling" in output) == (kind != "safetensors")
    assert bits(elaunch.load("ours")) == bits({"model": tree})


@pytest.mark.parametrize("kind", [*WRITERS, "Orbax"])
def test_other_commands_name_the_format_and_the_import_command(command, kind):
    WRITERS.get(kind, save_orbax)({"w": np.ones(2) if kind == "Orbax" else torch.ones(2)}, "theirs")
    expected = f"{kind.replace('legacy', 'torch.save')}.*elaunch checkpoint import theirs URL"
    with pytest.raises(elaunch.NoCheckpoint, match=expected):
        elaunch.load("theirs")
    for line in ("list theirs", "verify theirs", "export theirs out"):
        assert "elaunch checkpoint import theirs URL" in command.refuses(line)


@pytest.mark.parametrize("setting", ["start_from", "init_from"])
def test_a_launch_names_the_format_and_the_import_command(tmp_path, setting):
    torch.save({"w": torch.ones(1)}, tmp_path / "theirs")
    (tmp_path / "train.py").touch()
    done = run_command(f"checkpoint.{setting}=theirs", "train.py", cwd=tmp_path)
    assert done.returncode == 2
    assert "is a torch.save file. Convert it with `elaunch checkpoint import" in done.stderr
    assert ("URL --subtree model`" in done.stderr) == (setting == "init_from")


def test_one_shard_points_to_its_folder(command):
    os.mkdir("hf")
    shard = "hf/model-00001-of-00004.safetensors"
    safetensors.torch.save_file({"w": torch.ones(2)}, shard)
    assert "import its folder, hf" in command(f"import {shard} ours")
    assert "checkpoint import hf URL" in command.refuses(f"list {shard}")


def test_an_empty_file_and_a_dangling_link_are_named(command):
    Path("empty.pt").touch()
    os.mkdir("hf")
    os.symlink("../blob", "hf/model.safetensors")
    dangling = "hf/model.safetensors is a symbolic link to ../blob, which does not exist"
    problems = {"empty.pt": "is an empty file", "hf": dangling, "hf/model.safetensors": dangling}
    for source, problem in problems.items():
        assert problem in command.refuses(f"import {source} ours")
        assert problem in command.refuses(f"list {source}")


def test_a_load_from_a_run_folder_points_to_its_checkpoints(command):
    elaunch.save({"w": np.ones(2)}, "run/checkpoints")
    with pytest.raises(elaunch.NoCheckpoint, match="its checkpoints are in run/checkpoints"):
        elaunch.load("run")


def test_an_unfinished_save_of_ours_is_not_called_foreign(command):
    elaunch.save({"w": torch.ones(2)}, "ours")
    assert "already an elaunch checkpoint" in command.refuses("import ours again")
    os.remove("ours/manifest.json")
    assert command.refuses("list ours") == "there is no checkpoint at ours"


@pytest.mark.parametrize("shard_size", ["1KB", "1GB"])
def test_a_hugging_face_cache_folder_fills_a_model(command, shard_size):
    model, fresh = llama(), llama()
    model.save_pretrained("blobs", max_shard_size=shard_size)
    os.mkdir("snapshot")
    for number, name in enumerate(os.listdir("blobs")):
        os.rename(f"blobs/{name}", f"blobs/{number}")
        os.symlink(f"../blobs/{number}", f"snapshot/{name}")
    torch.save(MakesFolder(), "snapshot/training_args.bin")
    command("import snapshot ours --subtree model")
    elaunch.load("ours", fresh, subtree="model")
    assert bits(fresh.state_dict()) == bits(model.state_dict())


def test_sharded_pickles_are_joined_and_checked_against_their_index(command):
    os.mkdir("hf")
    first, second = (f"pytorch_model-0000{n}-of-00002.bin" for n in (1, 2))
    torch.save({"a": torch.ones(1)}, f"hf/{first}")
    assert "not their index" in command.refuses("import hf ours")
    index = f'{{"weight_map": {{"a": "{first}", "b": "{second}"}}}}'
    Path("hf/pytorch_model.bin.index.json").write_text(index)
    assert f"lacks 1 of the 2 shards that its index names, such as {second}" in command.refuses(
        "import hf ours"
    )
    Path("hf", second).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    assert "git lfs pull" in command.refuses("import hf ours")
    torch.save({"c": torch.zeros(1)}, f"hf/{second}")
    assert f"{second} lacks b" in command.refuses("import hf ours")
    torch.save({"b": torch.zeros(1)}, f"hf/{second}")
    assert command("import hf ours").count("unpickling") == 1
    assert bits(elaunch.load("ours")) == bits({"a": torch.ones(1), "b": torch.zeros(1)})


@pytest.mark.parametrize("kind", ["torch.save", "DCP"])
def test_a_training_state_fills_live_objects(command, kind):
    model, optimizer = trained()
    wrapped = {f"module._orig_mod.{key}": it for key, it in model.state_dict().items()}
    arguments = argparse.Namespace(lr=0.1)
    state = {"model": wrapped, "optimizer": optimizer.state_dict(), "epoch": 7, "args": arguments}
    WRITERS[kind](state, "theirs")
    assert "is now model.0.weight" in command("import theirs ours")
    fresh, other = trained()
    loaded = elaunch.load("ours", {"model": fresh, "optimizer": other, "epoch": 0, "args": None})
    assert (loaded["epoch"], loaded["args"]) == (7, {"lr": 0.1})
    assert bits(fresh.state_dict()) == bits(model.state_dict())
    assert bits(other.state_dict()["state"]) == bits(optimizer.state_dict()["state"])
    command("import theirs kept --keep-names --select model")
    assert list(elaunch.load("kept")) == list(wrapped)


def test_tensors_from_a_gpu_and_tied_tensors_are_imported(command, monkeypatch):
    shared = torch.randn(4, 4)
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        torch.save({"a": shared, "b": shared, "transposed": shared.T}, "theirs")
    assert b"cuda:3" in Path("theirs").read_bytes()
    command("import theirs ours")
    loaded = elaunch.load("ours")
    assert loaded["a"] is loaded["b"]
    assert bits(loaded["transposed"]) == bits(shared.T)


def test_a_file_that_is_larger_than_memory_is_mapped(command):
    size = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total)
    with FakeTensorMode():
        huge = torch.empty(size, dtype=torch.uint8)
    with torch.serialization.skip_data(materialize_fake_tensors=True):  # The file is sparse.
        torch.save({"optimizer": huge, "w": torch.zeros(3)}, "theirs")
    modified = os.stat("theirs").st_mtime_ns
    command("import theirs ours --drop optimizer")
    assert bits(elaunch.load("ours")) == bits({"w": torch.zeros(3)})
    assert os.stat("theirs").st_mtime_ns == modified


def test_an_archive_that_was_compressed_again_is_not_mapped(command):
    torch.save({"w": torch.ones(1000)}, "plain")
    with zipfile.ZipFile("plain") as old, zipfile.ZipFile("packed", "w", 8) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    command("import packed ours")
    assert bits(elaunch.load("ours")) == bits({"w": torch.ones(1000)})


@pytest.mark.parametrize("place", ["torch.save", "legacy", "DCP", ".metadata"])
def test_a_pickle_runs_no_code_without_trust(command, place):
    WRITERS.get(place, WRITERS["DCP"])({"w": torch.ones(1), "x": MakesFolder()}, "theirs")
    if place == ".metadata":
        Path("theirs/.metadata").write_bytes(pickle.dumps(MakesFolder()))
    message = command.refuses("import theirs ours")  # It also checks that no folder appears.
    assert "posix.mkdir" in message
    assert "--trust" in message


def test_a_trusted_pickle_may_hold_a_module_and_objects_to_drop(command):
    model = network()
    torch.save({"model": model, "ratio": fractions.Fraction(1, 3)}, "theirs")
    assert "cannot store ratio" in command.refuses("import theirs ours --trust")
    assert "without restrictions" in command("import theirs ours --trust --drop ratio")
    assert bits(elaunch.load("ours", network(), subtree="model").state_dict()) == bits(
        model.state_dict()
    )


def test_keys_can_be_selected_dropped_and_renamed(command):
    one = torch.ones(1)
    inner = {"net.h.0.w": one, "net.h.0.attn.bias": one, "net.h.1.w": one, "scale": one}
    torch.save({"state_dict": inner, "epoch": 1}, "theirs")
    start = "import theirs ours --select state_dict"
    for wrong in ("--select statedict", "--drop *.mask", "--strip-prefix model."):
        assert wrong.split()[0] in command.refuses(f"{start} {wrong}")
    assert "no arrays" in command.refuses(f"{start} --drop *")
    command(f"{start} --drop *.attn.bias --strip-prefix net. --add-prefix base. --subtree a/b")
    assert list(elaunch.load("ours", subtree="a/b")) == ["base.h.0.w", "base.h.1.w", "base.scale"]
    command(f"{start} --drop *.attn.bias --nest --force")
    assert elaunch.load("ours") == {"net": {"h": [{"w": one}, {"w": one}]}, "scale": one}


def test_a_rename_never_loses_a_key(command):
    torch.save({"net.w": torch.ones(1), "w": torch.ones(1), "net": torch.ones(1)}, "theirs")
    assert "both be named 'w'" in command.refuses("import theirs ours --strip-prefix net.")
    assert "'net' is the name of both" in command.refuses("import theirs ours --nest")


@pytest.mark.parametrize("kind", WRITERS)
def test_a_truncated_source_is_refused(command, kind):
    WRITERS[kind](weights(), "theirs")
    truncate("theirs/__0_0.distcp" if kind == "DCP" else "theirs")
    assert "truncated" in command.refuses("import theirs ours")


def test_a_source_that_is_no_single_checkpoint_is_explained(command):
    assert "does not exist" in command.refuses("import absent ours")
    assert "download" in command.refuses("import memory://theirs ours")
    Path("notes").write_text("hello")
    assert "not in a format" in command.refuses("import notes ours")
    WRITERS["DCP"]({"w": torch.ones(1)}, "run/step-1")
    assert "name one of step-1" in command.refuses("import run ours")
    os.remove("run/step-1/.metadata")
    assert "no .metadata" in command.refuses("import run/step-1 ours")
    for name in ("best.pt", "last.pt"):
        torch.save({}, f"run/{name}")
    assert "name one of best.pt, last.pt" in command.refuses("import run ours")


def test_a_destination_is_replaced_only_with_force(command):
    torch.save({"w": torch.ones(1)}, "theirs")
    elaunch.save({"earlier": 1}, "ours")
    assert "--force" in command.refuses("import theirs ours")
    assert elaunch.load("ours") == {"earlier": 1}
    assert "is a file" in command.refuses("import theirs theirs --force")
    assert "holds a torch.save file" in command.refuses("import theirs . --force")
    command("import theirs ours --force")
    assert list(elaunch.load("ours")) == ["w"]


def test_the_destination_and_the_advice_work_on_a_remote_store(command, tmp_path):
    url = f"memory://{tmp_path.name}"
    torch.save({"w": torch.ones(1)}, "theirs")
    command(f"import theirs {url}/ours")
    assert list(elaunch.load(f"{url}/ours")) == ["w"]
    fsspec.filesystem("memory").put("theirs", f"{url}/theirs")
    with pytest.raises(elaunch.NoCheckpoint, match=r"is a torch\.save file"):
        elaunch.load(f"{url}/theirs")


@pytest.mark.parametrize(("kind", "extra"), [("safetensors", "safetensors"), ("DCP", "torch")])
def test_a_missing_library_names_its_extra(command, monkeypatch, kind, extra):
    WRITERS[kind]({"w": torch.ones(1)}, "theirs")
    monkeypatch.setitem(sys.modules, extra, None)
    assert f"pip install 'elaunch[{extra}]'" in command.refuses("import theirs ours")


@pytest.mark.parametrize("options", [{}, {"use_zarr3": True}, {"use_ocdbt": False}])
def test_an_orbax_tree_fills_the_live_one(command, options):
    def state(seed):
        params = {"w": jax.random.normal(jax.random.key(seed), (10, 12), jnp.bfloat16)}
        moments = optax.scale_by_adam().init(params)._replace(count=jnp.array(seed))
        tree = {"host": np.arange(50) * seed, "key": jax.random.key(seed), "name": f"run {seed}"}
        return tree | {"opt": moments, "params": params, "step": seed}

    save_orbax(state(1), "theirs", **options)
    command("import theirs ours")
    assert bits(elaunch.load("ours", state(2))) == bits(state(1))


def test_the_newest_finished_step_of_a_manager_is_imported_with_its_items(command, tmp_path):
    def model(seed):
        return nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(seed)))

    with ocp.CheckpointManager(tmp_path / "theirs") as manager:
        for step in (9, 10):
            saved = ocp.args.StandardSave(nnx.state(model(step)))
            items = ocp.args.Composite(model=saved, data=ocp.args.JsonSave({"step": step}))
            manager.save(step, args=items)
    shutil.copytree("theirs/9", "theirs/11.orbax-checkpoint-tmp")
    assert "from theirs/10" in command("import theirs ours")
    loaded = elaunch.load("ours", {"model": model(0), "data": {}})
    assert loaded["data"] == {"step": 10}
    assert bits(loaded["model"].layers[0].kernel[...]) == bits(model(10).layers[0].kernel[...])


def test_a_managers_only_item_needs_no_name(command, tmp_path):
    with ocp.CheckpointManager(tmp_path / "theirs") as manager:
        manager.save(1, args=ocp.args.StandardSave({"w": np.ones(2)}))
    command("import theirs/1 ours")
    assert list(elaunch.load("ours")) == ["w"]


def test_a_missing_orbax_chunk_is_not_read_as_zeros(command):
    save_orbax({"w": np.ones(64)}, "theirs", use_ocdbt=False)
    os.remove("theirs/w/1")
    assert "cannot read w" in command.refuses("import theirs ours")


DCP_ON_THREE_RANKS = """
import os, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
rank = int(sys.argv[1])
dist.init_process_group("gloo", store=dist.FileStore("store", 3), rank=rank, world_size=3)
mesh, table = init_device_mesh("cpu", (3,)), torch.arange(14.0).reshape(2, 7)
model = {f"layer.{axis}": distribute_tensor(table, mesh, [Shard(axis)]) for axis in (0, 1)}
dcp.save({"model": model, "ranks": {f"r{rank}": [rank, "x"]}}, checkpoint_id="theirs")
dist.barrier()
os._exit(0)  # Gloo sometimes aborts while the interpreter exits.
"""
ORBAX_ON_FOUR_DEVICES = """
import os, jax, numpy as np, orbax.checkpoint as ocp
jax.config.update("jax_num_cpu_devices", 4)
mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("x", "y"))
def put(value, *axes):
    return jax.device_put(value, jax.NamedSharding(mesh, jax.sharding.PartitionSpec(*axes)))
tree = {"key": put(jax.random.key(5)), "w": put(np.arange(24.0).reshape(4, 6), "x", "y")}
ocp.PyTreeCheckpointer().save(os.path.abspath("theirs"), tree)
"""


@pytest.mark.slow
def test_dcp_from_several_ranks_with_uneven_shards(command):
    ranks = [subprocess.Popen([sys.executable, "-c", DCP_ON_THREE_RANKS, n]) for n in "012"]
    assert [rank.wait() for rank in ranks] == [0, 0, 0]
    command("import theirs ours")
    loaded, table = elaunch.load("ours"), torch.arange(14.0).reshape(2, 7)
    assert bits(loaded["model"]) == bits({"layer.0": table, "layer.1": table})
    assert loaded["ranks"] == {f"r{rank}": [rank, "x"] for rank in range(3)}
    os.remove("theirs/__2_0.distcp")
    assert "__2_0.distcp is missing" in command.refuses("import theirs other")


@pytest.mark.slow
def test_orbax_from_devices_that_do_not_exist_here(tmp_path):
    subprocess.run([sys.executable, "-c", ORBAX_ON_FOUR_DEVICES], cwd=tmp_path, check=True)
    done = run_command("checkpoint", "import", "theirs", "ours", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    expected = {"key": jax.random.key(5), "w": jnp.arange(24.0).reshape(4, 6)}
    assert bits(elaunch.load(tmp_path / "ours")) == bits(expected)
