"""Which snapshots and backups a node keeps, when attempts change and commands come late."""

import pytest

from elaunch.protocol import commands
from elaunch.protocol.plan import RetryPlan
from elaunch.snapshots.messages import Filled, Reserve
from elaunch.snapshots.node_snapshots import NodeSnapshots
from elaunch.snapshots.slot_table import SlotState

STEP = 8


def start(attempt, **more):
    return commands.Start(attempt, 0, 2, "10.0.0.1", (1, 2), 0, 3, RetryPlan(), **more)


@pytest.fixture
def node():
    """A node with its own part of STEP from attempt 0, and the backup of another node's."""
    node = NodeSnapshots(0, 1, lambda event: None)
    node.begin_attempt(start(0))
    table = node.slot_table
    table.max_slots = 2
    table.request(0, Reserve(STEP, 1, True))
    table.add_slot_if_needed().state = SlotState.FREE
    ((_, slot),) = table.answer_requests()
    slot.attempt = 0
    table.mark_filled(0, Filled(STEP, 0, 0, [], 0, True, True))
    node.on_sealed(slot, "", sends_backup=False)
    assert node.backups.add(0, STEP, [STEP], "backup")
    table.end_attempt()
    return node


def test_an_attempt_restores_from_the_snapshot_that_it_names(node):
    node.begin_attempt(start(2, snapshot=STEP, taken_in=0))
    slot, backup = node.restore_sources()
    assert (slot.step, backup) == (STEP, "backup")


def test_the_same_step_of_another_attempt_is_not_restored(node):
    node.begin_attempt(start(2, snapshot=STEP, taken_in=1))
    assert node.restore_sources() == (None, None)


def test_a_late_backup_from_an_earlier_attempt_is_refused(node):
    node.begin_attempt(start(1, snapshot=STEP, taken_in=0))
    assert not node.backups.add(0, STEP + 1, [STEP + 1], "late")
    assert node.backups.get(STEP + 1) is None


def test_a_backup_is_kept_while_the_news_that_it_is_settled_is_late(node):
    for step in range(STEP + 1, STEP + 5):  # each is dropped, because another node skips it
        node.backups.add(0, step, [STEP, step], "dropped")
    node.handle(commands.SnapshotSettled(0, STEP))
    assert node.backups.get(STEP) == "backup"


def test_only_the_settled_backup_outlasts_the_senders_snapshot(node):
    node.handle(commands.SnapshotSettled(0, STEP))
    for step in range(STEP + 1, STEP + 5):
        node.backups.add(0, step, [step - 1, step], "newer")
    assert [step - STEP for step in range(20) if node.backups.get(step)] == [0, 3, 4]


def test_a_late_command_from_an_earlier_attempt_drops_nothing(node):
    node.begin_attempt(start(1, snapshot=STEP, taken_in=0))
    node.handle(commands.DropSnapshot(0, STEP))
    assert node.restore_sources()[0].step == STEP
