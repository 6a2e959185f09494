"""Bad input exits 2 with one message, before Ray is even imported."""

import os
import subprocess
import sys

import pytest

from harness import elaunch, environment

RECIPE = "+recipe=librispeech"
WITHOUT = "import sys; sys.modules.update(dict.fromkeys({}))\nimport elaunch.__main__"


def refusal(folder, *words, missing=()):
    (folder / "train.py").touch()
    (folder / "empty").mkdir(exist_ok=True)
    command = [sys.executable, "-c", WITHOUT.format(["ray", *missing]), *words]
    done = subprocess.run(
        command, cwd=folder, env=environment(folder), capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (2, ""), done.stderr
    assert done.stderr.startswith("elaunch: ")
    assert done.stderr.count("\n") == 1
    return done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "nothing to run"),
        (["workers.per_nod=2", "train.py"], "Did you mean workers.per_node?"),
        (["+workers.per_nod=2", "train.py"], "Did you mean workers.per_node?"),
        (["per_node=2", "train.py"], "Did you mean workers.per_node?"),
        (["lr=0.1", "train.py"], "go after its name"),
        (["+recipe=librispech"], "Did you mean librispeech?"),
        (["librispeech"], "Did you mean +recipe=librispeech?"),
        (["staus", "runs/x"], "Did you mean status?"),
        (["--confg-dir", "x"], "Did you mean --config-dir?"),
        (["--config-dir", "nowhere", RECIPE], "nowhere is not a folder"),
        (["recipe.steps=5", "train.py"], "+recipe=NAME"),
        ([RECIPE, "recipe.step=5"], "Did you mean recipe.steps?"),
        ([RECIPE, "+recipe.stepz=5"], "Did you mean recipe.steps?"),
        ([RECIPE, "recipe.steps=many"], "recipe.steps=many is not valid: it takes int"),
        ([RECIPE, "recipe.size=smal"], "Did you mean small?"),
        ([RECIPE, "recipe.data=empty"], "empty"),
        ([RECIPE, "train.py"], "has its own program"),
        (["restart.max=few", "train.py"], "restart.max=few is not valid: it takes a whole number"),
        (["restart.max=-1", "train.py"], "0 or more"),
        (["workers.per_node=1,2", "train.py"], "workers.per_node=1,2 is not valid"),
        (["workers.per_node=99999", "train.py"], "from 1 to 1024"),
        (["workers.per_node=1.5", "train.py"], "workers.per_node=1.5 is not valid"),
        (["workers=2", "train.py"], "Did you mean workers.per_node?"),
        (["timeouts.step=soon", "train.py"], "it takes a duration"),
        (["timeouts.step=2h", "train.py"], "raise timeouts.collective"),
        (["checkpoint.every=0", "train.py"], "checkpoint.every=0 is not valid"),
        (["checkpoint.keep=null", "train.py"], "checkpoint.keep=null is not valid"),
        (["run.resume=allways", "train.py"], "Did you mean always?"),
        (["restart.on_repeat=skp", "train.py"], "Did you mean skip?"),
        (["memory.limit=2", "train.py"], "it takes a size of 1MiB or more"),
        (["memory.allocator=tcmaloc", "train.py"], "Did you mean tcmalloc?"),
        (["memory.allocator=train.py", "train.py"], "cannot be preloaded"),
        (["logs.causes=none.yaml", "train.py"], "cannot read none.yaml"),
        (["run.replay=3", "train.py"], "never ran that step"),
        (["why", "empty"], "there is no run in empty"),
        (["stacks", "empty"], "there is no run in empty"),
        (["run.name=${nowhere}", "train.py"], "nowhere"),
        (["run.dir=s3://bucket/x", "train.py"], "goes in checkpoint.url"),
        (["timeouts.step=1h30", "--cfg"], "it takes a duration"),
        (["trian.py"], "Did you mean train.py?"),
        (["run.dir=train.py/run", "train.py"], "cannot write to train.py/run"),
        (["run.dir=/proc/run", "train.py"], "cannot write to /proc/run"),
        (["checkpoint.url=/proc/run", "train.py"], "Check checkpoint.url"),
        (["checkpoint.url=s4://me:secret@bucket", "train.py"], "cannot use s4://***@bucket"),
        (["checkpoint.init_keys=[model]", "train.py"], "no effect without checkpoint.init_from"),
        (["checkpoint.start_from=empty", "train.py"], "no checkpoint at"),
        (
            ["checkpoint.start_from=runs/train/checkpoints/step-00000001", "train.py"],
            "own run.name",
        ),
        (["status", "empty"], "there is no run in empty"),
        (["checkpoint", "list", "empty"], "there is no checkpoint at empty"),
    ],
)
def test_the_message_names_the_cause(tmp_path, words, message):
    assert message in refusal(tmp_path, *words)
    assert not list(tmp_path.glob("runs/*/journal"))


def test_a_missing_extra_comes_with_its_install_command(tmp_path):
    assert "pip install 'elaunch[librispeech]'" in refusal(tmp_path, RECIPE, missing=["soundfile"])
    message = refusal(tmp_path, "checkpoint.url=s3://b/k", "train.py", missing=["s3fs"])
    assert "pip install 'elaunch[s3]'" in message


def test_gpu_workers_need_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "no NVIDIA GPU" in refusal(tmp_path, "workers.per_node=gpu", "train.py")


@pytest.mark.parametrize("words", [["--help"], ["--version"], ["status", "."]])
def test_the_quick_commands_import_nothing_heavy(tmp_path, words):
    done = elaunch(*words, cwd=tmp_path, PYTHONPROFILEIMPORTTIME=1)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "elaunch.cli.main" in imported
    assert not imported & {"ray", "hydra", "torch", "jax", "numpy", "fsspec"}


def test_importing_elaunch_imports_no_framework():
    names = "elaunch.init, elaunch.save, elaunch.load, elaunch.PerRank"
    heavy = {"ray", "hydra", "torch", "jax"}
    code = f"import sys, elaunch; {names}; print({heavy} & set(sys.modules))"
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=os.environ, text=True)
        == "set()\n"
    )
