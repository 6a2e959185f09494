"""Each way in which a checkpoint can be wrong has a quick, named error."""

import contextlib
import json
import os

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jobs import checkpoints_at, require_whole, store

import elaunch
from elaunch.checkpoint import manifest


@pytest.fixture
def folder(tmp_path):
    elaunch.save({"w": np.arange(6.0).reshape(2, 3), "n": 2**80}, tmp_path)
    return tmp_path


def reseal(folder, change):
    """Edit the manifest and give it a fitting checksum, as a faulty writer might."""
    content = json.loads((folder / "manifest.json").read_text())
    del content["checksum"]
    change(content)
    body = json.dumps(content).encode()[:-1]
    sealed = b'%s,"checksum":"%s"}' % (body, manifest.checksum(body).encode())
    (folder / "manifest.json").write_bytes(sealed)


def test_a_change_to_any_byte_of_any_file_is_caught(folder):
    for file in folder.iterdir():
        intact = file.read_bytes().rstrip(b"\n")
        for at in range(len(intact)):
            for damaged in (intact[:at], intact[:at] + bytes([intact[at] ^ 1]) + intact[at + 1 :]):
                file.write_bytes(damaged)
                with pytest.raises(elaunch.DamagedCheckpoint):
                    elaunch.load(folder)
        file.write_bytes(intact)
    assert elaunch.load(folder)["n"] == 2**80


def nested(depth):
    return {"type": "object", "state": nested(depth - 1)} if depth else None


def rename_file(name):
    def change(content):
        content["files"] = {name: content["files"].popitem()[1]}
        content["shards"]["w"][0]["file"] = name

    return change


def set_value(kind, text):
    return lambda m: m.update(tree={"type": "value", "kind": kind, "text": text})


def keyed(kind, key):
    return lambda m: m.update(tree={"type": "keyed", "kind": kind, "items": [[key, 1]]})


EMPTY_LIST = {"type": "items", "kind": "list", "items": []}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (rename_file("../other.safetensors"), "not a data file in its folder"),
        (rename_file("/etc/x.safetensors"), "not a data file in its folder"),
        (rename_file("absent.safetensors"), "absent.safetensors is missing"),
        (lambda m: m.update(format="other"), "not an elaunch manifest"),
        (lambda m: m.pop("tree"), "missing required field"),
        (lambda m: m.update(tree=nested(150)), "nested too deeply"),
        (lambda m: m.update(tree={"type": "array", "name": "x"}), "does not list"),
        (lambda m: m.update(tree={"type": "pickle"}), "malformed"),
        (lambda m: m.update(tree={"type": "per_rank", "ranks": []}), "no rank"),
        (
            lambda m: m.update(tree={"type": "items", "kind": "set", "items": [EMPTY_LIST]}),
            "malformed set",
        ),
        (keyed("dict", EMPTY_LIST), "key that no dict could have"),
        (set_value("os.system", "x"), "malformed 'os.system' value"),
        (set_value("torch.dtype", "hub"), "malformed 'torch.dtype' value"),
        (set_value("numpy", "O AAAAAAAAAAA="), "malformed 'numpy' value"),
        (lambda m: m["arrays"]["w"].update(dtype="object"), "unknown dtype"),
        (lambda m: m["arrays"]["w"].update(shape=[2**40, 2**40]), "impossible shape"),
        (lambda m: m["arrays"]["w"].update(shape=[2, 4]), "exactly once"),
        (lambda m: m["shards"]["w"].append(m["shards"]["w"][0]), "exactly once"),
        (lambda m: m["shards"]["w"][0].update(offset=0), "gap or an overlap"),
        (lambda m: m["shards"]["w"][0].update(checksums=[]), "lacks checksums"),
        (lambda m: next(iter(m["files"].values())).update(header_size=2**40), "malformed"),
    ],
)
def test_a_wrong_manifest_is_named(folder, change, message):
    reseal(folder, change)
    with pytest.raises(elaunch.DamagedCheckpoint, match=message):
        elaunch.load(folder)


def test_huge_and_deeply_nested_manifests_are_refused(folder):
    (folder / "manifest.json").write_text('{"x":' + "[" * 10**6)
    with pytest.raises(elaunch.DamagedCheckpoint, match="nested too deeply"):
        elaunch.load(folder)
    os.truncate(folder / "manifest.json", 1 << 40)
    with pytest.raises(elaunch.DamagedCheckpoint, match="over the limit"):
        elaunch.load(folder)


def places(value):
    inner = value.items() if isinstance(value, dict) else enumerate(value)
    for key, child in inner:
        yield value, key
        if isinstance(child, dict | list):
            yield from places(child)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300)
@given(
    st.integers(0, 999),
    st.sampled_from([None, -1, 0, 3, 2**63, 0.5, "", "w", "jax", [], {}, [[0, 1]]]),
)
def test_no_edit_gets_past_the_named_errors(folder, where, value):
    def change(content):
        every = list(places(content))
        container, key = every[where % len(every)]
        container[key] = value

    intact = (folder / "manifest.json").read_bytes()
    reseal(folder, change)
    with contextlib.suppress(elaunch.CheckpointError):
        elaunch.load(folder)
    (folder / "manifest.json").write_bytes(intact)
    assert elaunch.load(folder)["n"] == 2**80


def test_a_folder_of_steps_gives_the_newest_good_one_and_is_left_as_it_is(tmp_path):
    store(checkpoints_at(tmp_path), 1, 2, 3)
    (tmp_path / "step-00000003/manifest.json").unlink()
    next(tmp_path.glob("step-00000002/*.safetensors")).unlink()
    before = set(tmp_path.rglob("*"))
    with pytest.warns(UserWarning, match="step-00000002, which is damaged"):
        assert require_whole(elaunch.load(tmp_path)) == 1
    assert set(tmp_path.rglob("*")) == before


def test_a_newer_format_is_never_skipped_as_damage(tmp_path):
    store(checkpoints_at(tmp_path), 1, 2)
    reseal(tmp_path / "step-00000002", lambda content: content.update(version=manifest.VERSION + 1))
    with pytest.raises(elaunch.NewerFormat, match="upgrade elaunch"):
        elaunch.load(tmp_path)


def test_nothing_there_is_a_file_not_found(tmp_path):
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        elaunch.load(tmp_path / "absent")
