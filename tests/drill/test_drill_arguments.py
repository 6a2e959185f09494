"""Whatever its arguments say, a drill's runs keep to its own folder and to this node."""

from pathlib import Path

import pytest
import yaml

from elaunch.cli import drill, run
from elaunch.cli.command_line import parse
from elaunch.protocol.errors import UsageError
from harness import workload

SCRIPT = workload("momentum_job")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--steps=3"], "a drill needs 4"),
        (["--faults=spike", "--steps=20"], "a spike needs 60"),
        (["--faults", "kill,hnag"], "Did you mean hang"),
        (["--stesp=5"], "Did you mean --steps"),
        (["--multirun", "restart.max=1,2"], "leave out --multirun"),
        (["run.replay=5"], "leave out run.replay"),
        (["timeouts.on_expiry=warn"], "--faults=kill,preempt"),
        (["checkpoint.start_from=nowhere"], "there is no checkpoint"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(words, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=message):
        drill.main([*words, SCRIPT])
    assert list(tmp_path.iterdir()) == []


def test_no_flag_variable_or_recipe_leads_a_run_elsewhere(tmp_path, monkeypatch):
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe/mine.yaml").write_text(
        "# @package _global_\n"
        "run: {dir: /real, resume: never}\n"
        "checkpoint: {url: 's3://real/job', keep_every: 5}\n"
        "monitor: {webhook: 'env:HOOK', listen: 9000, tensorboard: /real/board}\n"
    )
    monkeypatch.setenv("PET_LOG_DIR", "/real/logs")
    words = ["--config-dir", str(tmp_path), "+recipe=mine", "--nnodes=2:4", "--node-rank=1"]
    words += ["--rdzv-endpoint=localhost:29400", "--nproc-per-node=3", "-m", "train", "--lr=1"]
    command, notices = drill.command_of(parse(words))
    request = run.request_of(parse(command.words(tmp_path / "own")))

    assert (request.run.dir, request.run.resume) == (tmp_path / "own", "auto")
    assert Path(request.checkpoint.url).parent == Path(request.logs.dir).parent == request.run.dir
    assert (request.join, request.cluster, request.checkpoint.keep_every) == (None, None, None)
    assert not any(yaml.safe_load(request.config_yaml)["monitor"].values())
    assert (request.target, request.workers.per_node) == (["-m", "train", "--lr=1"], 3)
    assert notices == ["the drill runs on this node alone"]
