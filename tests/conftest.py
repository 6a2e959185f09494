import os
import signal

import hypothesis
import pytest

from harness import ROOT, Launcher

# Before JAX starts: several devices, so that one process can hold real shardings.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "6"

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

# The folders and files under tests/ whose tests are quick, unless they are marked or launch a job.
QUICK = (
    "agent/",
    "policy/",
    "snapshots/",
    "accelerators/test_known_errors.py",
    "checkpoint/test_finite.py",
    "checkpoint/test_round_trip.py",
    "cli/test_encodings.py",
    "cli/test_goodput.py",
    "cli/test_may_change.py",
    "cli/test_mirror.py",
    "cli/test_redaction.py",
    "cli/test_setting_names.py",
    "drill/test_evaluation.py",
    "monitoring/test_metrics.py",
    "monitoring/test_tracker_backlog.py",
    "monitoring/test_webhook.py",
    "steering/test_rewind_records.py",
    "worker/test_sampler.py",
    "worker/test_spike_",
    "test_layers.py",
)


def is_listed_as_quick(path):
    return path.relative_to(ROOT / "tests").as_posix().startswith(QUICK)


def pytest_ignore_collect(collection_path, config):
    """Importing the other test files would take as long as running the quick tests."""
    if config.option.markexpr == "quick" and collection_path.is_file():
        return not is_listed_as_quick(collection_path) or None
    return None


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing a library such as Lightning sets variables, which every launch would inherit."""
    before = dict(os.environ)
    try:
        return (yield)
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]


def pytest_itemcollected(item):
    is_long = {"slow", "drill"} & {mark.name for mark in item.iter_markers()}
    if is_listed_as_quick(item.path) and not is_long and "launcher" not in item.fixturenames:
        item.add_marker("quick")


@pytest.fixture(scope="session", autouse=True)
def children_receive_signals():
    """nohup and `&` ignore these signals. A child inherits that, but does not inherit a handler."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(autouse=True)
def drills_wait_longer(request, monkeypatch):
    """Several share the cores, and some of them compile or keep the cores busy on purpose."""
    if request.node.get_closest_marker("drill"):
        monkeypatch.setattr("harness.PATIENCE", 500)


@pytest.fixture
def launcher(tmp_path):
    with Launcher(tmp_path) as started:
        yield started
