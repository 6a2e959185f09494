import pytest
from snapshot_node import Cluster

from elaunch.snapshots import client
from harness import PATIENCE


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    # On a busy machine, a slow answer must not pass for a refusal.
    monkeypatch.setattr(client, "_REPLY_TIMEOUT", PATIENCE)
    with Cluster(tmp_path / "store") as made:
        yield made


@pytest.fixture
def node(cluster):
    return cluster.start()
