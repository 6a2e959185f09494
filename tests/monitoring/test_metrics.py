"""/metrics as Prometheus's parser reads it, and /health."""

import contextlib
import json
import math
import re
import socket

import pytest
from msgspec.structs import replace
from receivers import LAUNCHED, get, scrape, tell

from elaunch.journal import jsonl, status
from elaunch.journal.jsonl import JournalRecord
from elaunch.monitoring import server
from elaunch.monitoring.dispatcher import Monitoring, MonitoringConfig
from elaunch.protocol import entries
from elaunch.system import network
from harness import ROOT, free_port

STARTED = [entries.AttemptStarted(0, 2, "the launch"), entries.RanksStarted(0, "a", {0: 1, 1: 2})]
CRASH = entries.Incident(0, "crash", [1], 57, "rank 1 raised", "")
STORED = entries.CheckpointStored(0, 50, 0.25, 1000)


def progress(step, attempt=0):
    return entries.Progress(
        attempt, step, 500, {}, [], entries.AttemptTimes(0, 1, 59, 0, step, step)
    )


@contextlib.contextmanager
def serving(folder, launched=LAUNCHED):
    wanted = MonitoringConfig(listen=network.Endpoint("127.0.0.1", 0))
    with contextlib.closing(Monitoring(wanted, folder, 3600)) as monitoring:
        monitoring.load_journal()
        tell(monitoring, launched)
        (notice,) = monitoring.poll()
        yield monitoring, int(re.search(r":(\d+)/metrics", notice.text)[1])


def test_the_metrics_tell_of_the_run_and_the_manual_of_each_metric(tmp_path):
    ranks = range(1024)
    sample = entries.RankSamples(0, [None, *ranks[1:]], [0.5] * 1023 + [2.0], [0.25 for _ in ranks])
    with serving(tmp_path) as (monitoring, port):
        assert scrape(port)["state", "starting"] == 1
        tell(
            monitoring,
            *STARTED,
            STORED,
            progress(60),
            entries.StepMetrics(0, 60, {"loss": 0.5}),
            sample,
        )
        found = scrape(port)
        tell(monitoring, CRASH, entries.AttemptStarted(1, 1, "a crash"))
        after = scrape(port)
    expected = {
        ("run_info", "demo", "id0"): 1,
        ("state", "starting"): 0,
        ("state", "running"): 1,
        ("incidents_total", "crash"): 0,
        ("metric", "loss"): 0.5,
        ("spent_seconds", "kept"): 60,
        ("rank_memory_bytes", "min"): 1 << 20,
        ("rank_memory_bytes", "median"): 512 << 20,
        ("rank_step_seconds", "max"): 2,
    }
    expected |= {"step": 60, "target_step": 500, "good_step": 50, "world_size": 2, "healthy": 1}
    expected |= {"checkpoint_size_bytes": 1000, "checkpoint_write_seconds": 0.25}
    assert {key: found[key] for key in expected} == expected
    assert len(found) < 60
    assert [after[key] for key in (("incidents_total", "crash"), "attempt", "step")] == [1, 1, 50]
    assert ("metric", "loss") not in after
    manual = set(re.findall(r"`elaunch_(\w+)", (ROOT / "docs/monitoring.md").read_text()))
    assert manual == {key if isinstance(key, str) else key[0] for key in found}


def test_users_names_stay_text_and_are_bounded(tmp_path):
    odd = 'a"} 1\nelaunch_step 9\\'
    many = {f"m{number}": 1 for number in range(500)}
    with serving(tmp_path, replace(LAUNCHED, name=odd)) as (monitoring, port):
        metrics = {odd: None, "\x1b[2J": 2, "x" * 201: 3} | many
        tell(
            monitoring,
            *STARTED,
            entries.StepMetrics(0, 1, metrics),
            entries.StepMetrics(0, 2, {"m0": 7}),
        )
        found = scrape(port)
    assert math.isnan(found["metric", odd])
    assert (found["run_info", odd, "id0"], found["step"]) == (1, 0)
    assert (found["metric", "\\x1b[2J"], found["metric", "m0"]) == (2, 7)
    assert sum(key[0] == "metric" for key in found) == status.MAX_METRICS


@pytest.mark.parametrize(("run_id", "crashes", "size"), [("id0", 1, 1000), ("other", 0, None)])
def test_counters_go_on_in_the_next_launch_of_the_same_run(tmp_path, run_id, crashes, size):
    for launch in ([*STARTED, STORED, CRASH], [entries.Ended("preempted", 75, "")]):
        with contextlib.closing(jsonl.SegmentWriter(tmp_path)) as writer:
            for entry in (LAUNCHED, *launch):
                writer.append(JournalRecord(1000.0, entry))
    with serving(tmp_path, replace(LAUNCHED, run_id=run_id, step=50)) as (_, port):
        found = scrape(port)
    assert (found["incidents_total", "crash"], found.get("checkpoint_size_bytes")) == (
        crashes,
        size,
    )
    assert found.get("checkpoint_age_seconds", math.inf) > 1e9 > found["seconds_since_progress"]


def test_only_what_elaunch_will_not_mend_is_unhealthy():
    run, polls = status.Status(), []

    def after(time, *told, polled=True):
        for entry in told:
            run.apply(JournalRecord(time, entry))
        polls.extend([time] * polled)
        facts = server.check_health(run, polls[-1], 3600, time)
        return facts["healthy"], facts["suspected"], facts["seconds_since_progress"]

    assert after(0, LAUNCHED) == (True, False, 0)
    assert after(10, *STARTED, progress(5)) == (True, False, 0)
    assert after(30, progress(5), entries.HangSuspected(CRASH)) == (True, True, 20)
    assert after(3630) == (True, True, 3620)
    assert after(3631) == (False, True, 3621)
    assert after(3640, CRASH, entries.AttemptStarted(1, 2, "a hang")) == (True, False, 3630)
    assert after(3650, entries.Resumed(1, 4, "memory", 1, 1), progress(4, 1))[2] == 3640
    assert after(3660, progress(5, 1)) == (True, False, 0)
    assert after(3960, polled=False)[0]
    assert not after(3961, polled=False)[0]


def test_health_is_in_the_status_code_and_the_json(tmp_path):
    with serving(tmp_path) as (monitoring, port):
        code, text = get(port, "/health?probe")
        assert (code, json.loads(text)["state"]) == (200, "starting")
        tell(monitoring, entries.Ended("failed", 1, "gave up"))
        code, text = get(port, "/health")
        assert (code, json.loads(text)["reason"], scrape(port)["healthy"]) == (503, "gave up", 0)
        assert get(port, "/") == (404, "see /metrics and /health\n")


def test_a_launcher_that_waits_to_take_over_is_healthy_and_counts_nothing_yet(tmp_path):
    with contextlib.closing(jsonl.SegmentWriter(tmp_path)) as writer:
        for entry in (LAUNCHED, entries.Ended("failed", 1, "gave up")):
            writer.append(jsonl.record_of(entry))
    wanted = MonitoringConfig(listen=network.Endpoint("127.0.0.1", port := free_port()))
    with contextlib.closing(Monitoring(wanted, tmp_path, 3600)) as monitoring:
        monitoring.load_journal()
        assert (get(port, "/health")[0], get(port, "/metrics")[0]) == (200, 503)


def test_stalled_and_garbled_clients_hold_nobody_up_and_the_port_comes_free(tmp_path, capfd):
    with contextlib.ExitStack() as stack:
        with serving(tmp_path) as (_, port):
            clients = []
            for start in [b"GET /metr"] * (server.MAX_CLIENTS + 8) + [b"\x16\x03\xff\r\n\r\n"]:
                clients.append(stack.enter_context(socket.create_connection(("127.0.0.1", port))))
                clients[-1].sendall(start)
            assert scrape(port)["healthy"] == 1
            clients[0].settimeout(5)  # less than the server would wait for it
            with contextlib.suppress(ConnectionResetError):
                assert clients[0].recv(1) == b""
        socket.create_server(("127.0.0.1", port)).close()
    assert capfd.readouterr() == ("", "")
