"""`elaunch checkpoint list`, `verify` and `export`, and the documented format."""

import json
import re

import numpy as np
import safetensors.torch
import torch
import transformers
from jobs import checkpoints_at, store

import elaunch
from compare import bits
from harness import ROOT
from harness import elaunch as command


def test_list_and_verify(tmp_path):
    store(checkpoints_at(tmp_path), 10, 20, loss=0.25)
    listed = command("checkpoint", "list", ".", cwd=tmp_path).stdout.splitlines()
    assert [line.split()[0] for line in listed] == ["step-00000010", "step-00000020"]
    assert listed[0].endswith("loss 0.25  [step, weights]")
    assert command("checkpoint", "verify", ".", cwd=tmp_path).returncode == 0

    # The random streams, which `load` would not even read.
    file = next(tmp_path.glob("step-00000020/*.safetensors"))
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    verified = command("checkpoint", "verify", ".", "--json", cwd=tmp_path)
    good, bad = json.loads(verified.stdout)
    assert (verified.returncode, good["step"], good["problem"]) == (1, 10, None)
    assert "fails its checksum" in bad["problem"]


def test_transformers_loads_an_export(tmp_path):
    config = transformers.GPT2Config(
        n_layer=1, n_head=1, n_embd=8, vocab_size=16, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    elaunch.save(
        {"model": torch.nn.DataParallel(model), "other": torch.ones(9)}, tmp_path / "stored"
    )
    config.save_pretrained(tmp_path / "hf")
    words = ("checkpoint", "export", "stored", "hf/model.safetensors", "--subtree", "model")
    assert command(*words, cwd=tmp_path).returncode == 0

    loaded, report = transformers.GPT2LMHeadModel.from_pretrained(
        tmp_path / "hf", output_loading_info=True
    )
    assert not any(report.values())
    tokens = torch.tensor([[1, 2, 3]])
    assert bits(loaded(tokens).logits) == bits(model(tokens).logits)
    assert "--force" in command(*words, cwd=tmp_path).stderr


def test_an_export_joins_nested_keys_and_is_whole_or_absent(tmp_path):
    big = torch.arange(5 << 20, dtype=torch.int32).reshape(5, -1).T
    tree = {"a": {"b": [torch.ones(2).bfloat16(), 7]}, "big": big, "none": torch.ones(0)}
    elaunch.save(tree, tmp_path / "stored")
    done = command("checkpoint", "export", "stored", "out.safetensors", cwd=tmp_path)
    assert "left out 1 plain value, such as a.b.1" in done.stderr
    exported = safetensors.torch.load_file(tmp_path / "out.safetensors")
    assert bits(dict(sorted(exported.items()))) == bits(
        {"a.b.0": tree["a"]["b"][0], "big": big, "none": tree["none"]}
    )

    file = next(tmp_path.glob("stored/*.safetensors"))
    file.write_bytes(file.read_bytes()[:-1] + b"!")
    assert (
        command("checkpoint", "export", "stored", "bad.safetensors", cwd=tmp_path).returncode == 1
    )
    assert {path.name for path in tmp_path.iterdir()} == {"stored", "out.safetensors"}


def test_the_reader_in_the_format_page_works(tmp_path):
    (code,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/checkpoint-format.md").read_text(), re.S
    )
    reader = {}
    exec(code, reader)
    table = np.arange(3 << 19, dtype=np.float32).reshape(3, -1)
    elaunch.save({"table": table}, tmp_path)
    assert (reader["read_array"](tmp_path, "table") == table).all()
    sharded = ROOT / "tests/stored/run-v1/checkpoints/step-00000002"
    assert (reader["read_array"](sharded, "0") == elaunch.load(sharded)[0]).all()
