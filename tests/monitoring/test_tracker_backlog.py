"""Which metrics a tracker is sent, for each way that a run can go back."""

import pytest
from receivers import LAUNCHED

from elaunch.journal.jsonl import JournalRecord
from elaunch.monitoring.trackers import backlog as module
from elaunch.monitoring.trackers.backlog import TrackerBacklog
from elaunch.protocol import entries

FINISHED, FAILED = entries.Ended("finished", 0, ""), entries.Ended("failed", 1, "gave up")


def steps(attempt, first, last):
    return [entries.StepMetrics(attempt, it, {"attempt": attempt}) for it in range(first, last + 1)]


def stored(step):
    return entries.CheckpointStored(0, step, 1.0, 1)


def resumed(attempt, step, source="url"):
    return entries.Resumed(attempt, step, source, None, None)


def feed(backlog, *told):
    """Returns the (step, attempt) of each row that a tracker that keeps up is sent."""
    rows = []
    for entry in told:
        backlog.apply(JournalRecord(0.0, entry))
        rows += backlog.take_stored()
    return [(row.step, row.values.get("attempt")) for row in rows]


@pytest.mark.parametrize(
    ("told", "attempts"),
    [
        pytest.param([*steps(0, 1, 4), stored(2), FAILED], [0, 0], id="not stored"),
        pytest.param([stored(2), *steps(0, 1, 3)], [0, 0], id="metrics after their checkpoint"),
        pytest.param([*steps(0, 1, 3), *steps(1, 1, 2), FINISHED], [1, 1], id="started over"),
        pytest.param(
            [*steps(0, 1, 3), resumed(1, 2, "memory"), *steps(1, 3, 4), stored(4)],
            [0, 0, 1, 1],
            id="from a snapshot",
        ),
        pytest.param(
            [
                *(*steps(0, 1, 3), stored(1), resumed(1, 3, "memory"), *steps(1, 4, 4)),
                *(resumed(2, 1), *steps(2, 2, 4), FINISHED),
            ],
            [0, 2, 2, 2],
            id="the snapshot is then lost",
        ),
        pytest.param(
            [*steps(0, 1, 3), LAUNCHED, resumed(1, 2), *steps(1, 3, 3), stored(3)],
            [0, 0, 1],
            id="killed before the checkpoint was recorded",
        ),
        pytest.param(
            [*steps(0, 1, 2), FINISHED, LAUNCHED, resumed(1, 2), *steps(1, 3, 4), FAILED],
            [0, 0],
            id="a finished run is extended",
        ),
        pytest.param(
            [*steps(0, 1, 3), stored(3), resumed(0, 1), *steps(0, 2, 5), FINISHED],
            [0, 0, 0],
            id="the script trains again",
        ),
    ],
)
def test_each_kept_step_is_sent_once(told, attempts):
    backlog = TrackerBacklog()
    assert feed(backlog, LAUNCHED, *told) == list(enumerate(attempts, 1))
    assert not backlog.undone


@pytest.mark.parametrize("opens_late", [False, True])
def test_a_rollback_past_a_checkpoint_repeats_no_step_and_is_noted(opens_late):
    backlog = TrackerBacklog()
    feed(backlog, LAUNCHED, *[resumed(1, 2)] * opens_late)
    backlog.skip_through(4)
    told = [*[resumed(1, 2)] * (not opens_late), *steps(1, 3, 4)]
    assert feed(backlog, *told) == []
    assert backlog.take_live().values["live/attempt"] == 1
    assert feed(backlog, *steps(1, 5, 5), stored(5)) == [(5, 1)]
    assert backlog.undone == range(3, 5)


def test_earlier_launches_are_sent_only_up_to_the_step_that_this_one_resumes_from():
    backlog = TrackerBacklog()
    for entry in (LAUNCHED, *steps(0, 1, 4), stored(4)):
        backlog.apply(JournalRecord(0.0, entry))
    told = [LAUNCHED, resumed(1, 2), *steps(1, 3, 4), FINISHED]
    assert feed(backlog, *told) == [(1, 0), (2, 0), (3, 1), (4, 1)]


def test_an_unchanged_script_has_only_its_step_and_incidents():
    backlog = TrackerBacklog()
    incident = entries.Incident(0, "crash", [1], 7, "rank 1 raised", "")
    assert feed(backlog, LAUNCHED, incident, entries.Progress(1, 9, None, {}, []), FINISHED) == []
    assert backlog.take_live()[1:] == (9, {"elaunch/incidents": 1})
    assert backlog.facts["elaunch/incident/0"] == "crash: attempt 0, step 7: rank 1 raised"


def test_a_long_outage_thins_the_oldest_rows_and_keeps_rare_metrics(monkeypatch):
    monkeypatch.setattr(module, "MOST_ROWS", 20)
    rare = entries.StepMetrics(0, 2, {"eval": 1.0, "inf": None})
    rows = feed(TrackerBacklog(), LAUNCHED, *steps(0, 1, 1), rare, *steps(0, 3, 100), FINISHED)
    assert len(rows) <= 20
    assert rows[:2] + rows[-10:] == [(1, 0), (2, None), *((it, 0) for it in range(91, 101))]
