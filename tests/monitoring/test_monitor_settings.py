"""The monitor settings: their refusals, and where the webhook's URL must not turn up."""

import sys
from pathlib import Path

import pytest
import yaml

from elaunch.cli.command_line import parse
from elaunch.cli.run import request_of, settings_of
from elaunch.config.compose import compose
from elaunch.drill.workspace import DrillCommand
from elaunch.launcher.request import request_for
from elaunch.monitoring.dispatcher import MonitoringConfig
from elaunch.protocol.errors import UsageError
from elaunch.system.redaction import redact
from harness import workload

SCRIPT = workload("plain")


def monitoring_of(*words):
    return request_for(compose(list(words), []), [], [SCRIPT], "script").monitor


def test_all_is_off_by_default_and_a_bare_port_is_on_loopback():
    assert monitoring_of() == MonitoringConfig(None, False, None)
    assert monitoring_of("monitor.listen=9100").listen == ("127.0.0.1", 9100)
    assert monitoring_of("monitor.listen=[::]:9100").listen == ("::", 9100)


@pytest.mark.parametrize(
    ("word", "told"),
    [
        ("listen=65536", "PORT or HOST:PORT"),
        ("listen=localhost", "PORT or HOST:PORT"),
        ("tensorboard=s3://me:hunter2@bucket", "a folder"),
        ("webhook=chat.example/hunter2", "env:NAME"),
        ("webhook=file:///hunter2", "env:NAME"),
        ("webhook=https://chat.example:x/hunter2", "env:NAME"),
        ("wandb=a/b/c", "PROJECT or ENTITY/PROJECT"),
        ("wandb=true", "PROJECT or ENTITY/PROJECT"),
        ("mlflow=me:hunter2@mlflow:5000", "a tracking URI"),
        ("mlflow=http://me:hunter2@mlflow:port", "a tracking URI"),
        ("webhook=env:NOT_SET", "NOT_SET, which is not set"),
        ("webhook=env:NO_URL", "NO_URL holds no http"),
    ],
)
def test_bad_values_are_refused_without_their_secret(monkeypatch, word, told):
    monkeypatch.setenv("NO_URL", "hunter2")
    with pytest.raises(UsageError, match=told) as refusal:
        monitoring_of(f"monitor.{word}")
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("given", ["{url}", "env:HOOK", "${{oc.env:HOOK}}"])
def test_the_url_is_in_nothing_that_is_shown_or_stored(monkeypatch, given):
    url = f"https://chat.example/it's/hunter2/{len(given)}"
    monkeypatch.setenv("HOOK", url)
    line = parse([f"monitor.webhook={given.format(url=url)}", "restart.max=1", SCRIPT])
    request = request_of(line)
    assert request.monitor.webhook == url
    assert "hunter2" not in repr(request) + settings_of(line) + redact(f"cannot reach {url}")
    assert request.command[0] == "elaunch restart.max=1"
    assert yaml.safe_load(request.config_yaml)["monitor"]["webhook"] in ("***", "env:HOOK")


def test_a_replay_and_a_member_have_no_outlets_and_need_no_variable():
    wanted = ["monitor.listen=9100", "monitor.tensorboard=true", "monitor.webhook=env:NOT_SET"]
    wanted += ["monitor.wandb=demo", "monitor.mlflow=http://127.0.0.1:1"]
    member = ["nodes.max=2", "nodes.endpoint=127.0.0.1:29400", "nodes.rank=1"]
    assert (
        monitoring_of(*wanted, "run.replay=3")
        == monitoring_of(*wanted, *member)
        == MonitoringConfig()
    )


def test_a_drill_has_no_trackers():
    drill = DrillCommand(["monitor.wandb=demo", "monitor.mlflow=http://127.0.0.1:1"], [], False)
    assert monitoring_of(*drill.words(Path("drill"))).trackers is None


@pytest.mark.parametrize("word", ["wandb=team/demo", "mlflow=http://127.0.0.1:1"])
def test_a_missing_client_gives_the_install_command(monkeypatch, word):
    kind, _, destination = word.partition("=")
    assert monitoring_of(f"monitor.{word}").destinations == {kind: destination}
    monkeypatch.setitem(sys.modules, kind, None)
    with pytest.raises(UsageError, match=rf"pip install 'elaunch\[{kind}\]'"):
        monitoring_of(f"monitor.{word}")
