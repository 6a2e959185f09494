"""What the journal's history is told, and how little of it a long launch keeps."""

import math

from scenario import Scenario, looping

from elaunch.journal.jsonl import JournalRecord
from elaunch.launcher.recorder import MetricThinner
from elaunch.policy.attempt import Attempt
from elaunch.policy.history import HistoryRecorder
from elaunch.protocol import entries, events


def test_a_metric_keeps_its_own_step_when_reports_are_merged():
    scenario = Scenario()
    first = events.MetricsReport(10, None, {"loss": 2.0, "wer": 0.5})
    merged = first.followed_by(events.MetricsReport(11, None, {"loss": 1.0}))
    scenario.says(0, merged.followed_by(events.MetricsReport(12, None, {"loss": math.inf})))
    assert scenario.all(entries.StepMetrics) == [
        entries.StepMetrics(0, 10, {"wer": 0.5}),
        entries.StepMetrics(0, 12, {"loss": None}),
    ]


def test_each_rank_has_its_own_pace_and_memory():
    scenario = Scenario()
    for seconds in range(1, 6):
        work = {
            0: events.StepCount(10 * seconds, seconds),
            1: events.StepCount(seconds // 4, seconds),
        }
        scenario.stand(looping(seconds), looping(seconds))
        scenario.tell(events.MemoryReport(0, 0, 0, 1 << 40, [], {0: 5 << 20, 1: 7 << 20}, work))
        scenario.wait(1)
    assert scenario.all(entries.RankSamples)[:2] == [
        entries.RankSamples(0, [5, 7], [0.1, None], [None, None]),
        entries.RankSamples(0, [5, 7], [0.1, 3.0], [None, None]),
    ]


def test_a_day_of_flickering_phases_leaves_few_entries_and_ends_on_the_true_one():
    history, phases, samples = HistoryRecorder(Attempt(0, {0: "a"}, 2, started=0)), [], []
    history.record(events.MemoryReport(0, 0, 0, 1 << 40, [], {0: 1, 1: 1}))
    for now in range(0, 86_400, 3):
        phase = ("step", "eval")[now % 2] if now < 86_370 else "export"
        groups = [entries.RankGroup([0, 1], now, phase)]
        phases += history.phase_entries(entries.Progress(0, now, None, {}, groups), now)
        samples += history.sample_entries(now)
    assert (phases[-1].phase, 5000 < len(phases) < 12_000) == ("export", True)
    assert 100 < len(samples) < 700


def test_thinning_spares_rare_metrics_and_the_first_nan():
    thinning, kept = MetricThinner(), []
    for step in range(100_000):
        metrics = {"loss": None if step == 77_777 else 1.0} | (
            {"wer": 0.1} if step % 1000 == 0 else {}
        )
        if thinning.keeps(JournalRecord(1.0 + step, entries.StepMetrics(0, step, metrics))):
            kept.append(step)
    assert len(kept) < 20_000
    assert {77_777, *range(0, 100_000, 1000), *range(1000)} <= set(kept)
