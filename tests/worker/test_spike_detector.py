"""The detector finds a loss that jumps and stays high, and leaves every healthy curve alone."""

import math
import random

import msgspec
import pytest

from elaunch.worker.spike_detector import CONFIRM, SpikeDetector

SEEDS, STEPS, AT = range(30), 500, 300


def falling(step, rng):
    return 2.5 + 8 * math.exp(-step / 40) + rng.gauss(0, 0.05)


def regression(step, rng):
    return (0.02 + math.exp(-step / 5)) * rng.gammavariate(3, 1 / 3)


CURVES = {
    "falling": falling,
    "regression": regression,
    "negative": lambda step, rng: falling(step, rng) - 20,
    "through zero": lambda step, rng: 3 - step / 100 + rng.gauss(0, 0.05),
    "around zero": lambda step, rng: rng.gauss(0, 0.1),
    "constant": lambda step, rng: 1.0,
    "heavy tails": lambda step, rng: rng.lognormvariate(0, 1.5),
    "mostly zero": lambda step, rng: max(0.0, rng.gauss(-1, 1)),
    "rising": lambda step, rng: 1 + step / 50 + rng.gauss(0, 0.01),
    "warm-up": lambda step, rng: falling(step, rng) + 30 * (3 <= step < 18),
    "cyclic": lambda step, rng: falling(step, rng) + math.sin(step / 8),
    "converged": lambda step, rng: math.exp(-step / 5) + 1e-4 * (step % 100 > 70) * rng.random(),
    "overflowing": lambda step, rng: math.inf if step % 50 < 12 else falling(step, rng),
}


def spikes_in(values, metric="loss"):
    detector = SpikeDetector(metric)
    found = [detector.add(step, value) for step, value in enumerate(values)]
    return list(filter(None, found))


def curve(shape, seed):
    rng = random.Random(seed)
    return [shape(step, rng) for step in range(STEPS)]


@pytest.mark.parametrize("name", [*CURVES, "zero"])
def test_a_healthy_curve_has_no_spike(name):
    for seed in SEEDS:
        assert not spikes_in(curve(CURVES.get(name, lambda *_: 0.0), seed)), seed


@pytest.mark.parametrize("name", [name for name in CURVES if name != "overflowing"])
def test_a_jump_that_lasts_is_found_at_its_step(name):
    for seed in SEEDS:
        values, rng = curve(CURVES[name], seed), random.Random(seed)
        height, rate = 10 ** rng.uniform(3, 12), rng.uniform(0.85, 1.05)
        values[AT:] = [value + height * rate**i for i, value in enumerate(values[AT:])]
        first = spikes_in(values)[0]
        assert AT - 1 <= first.noticed <= AT, seed  # The value before may be raised by chance.


@pytest.mark.parametrize("length", range(1, CONFIRM))
def test_a_blip_is_left_alone_and_does_not_hide_a_later_spike(length):
    values = curve(falling, length)
    values[AT : AT + length] = [1e9] * length
    assert not spikes_in(values)
    values[AT + 70 : AT + 90] = [12 - i / 4 for i in range(20)]
    assert [spike.noticed for spike in spikes_in(values)] == [AT + 70]


@pytest.mark.parametrize("factor", [0.3, 1.3, 2, 3])
@pytest.mark.parametrize("shape", [falling, regression, CURVES["constant"]])
def test_a_change_of_data_mix_is_left_alone(shape, factor):
    for seed in SEEDS:
        values = curve(shape, seed)
        for step in range(AT, STEPS):  # The model adapts a little.
            values[step] *= factor * (0.9 + 0.1 * math.exp((AT - step) / 30))
        assert not spikes_in(values), seed


def test_new_data_that_is_soon_learned_is_left_alone():
    for seed in SEEDS:
        rng = random.Random(seed)
        values = [(0.02 + 0.8 ** (step % AT)) * rng.gammavariate(8, 1 / 8) for step in range(STEPS)]
        assert not spikes_in(values), seed


def test_a_steady_loss_as_bad_as_the_untrained_one_is_a_spike():
    values = curve(falling, 0)
    values[AT:] = [value + 7.5 for value in values[AT:]]
    assert [spike.noticed for spike in spikes_in(values)] == [AT]


def test_a_spike_that_builds_up_is_traced_back_to_its_start():
    values = curve(falling, 0)
    values[AT:] = [value + 0.3 * 1.25**i for i, value in enumerate(values[AT : AT + 40])]
    first = spikes_in(values)[0]
    assert first.safe_step < AT < first.noticed - 4


def test_a_spike_is_traced_back_to_the_outlier_that_an_accumulated_update_took_in():
    values = curve(falling, 0)
    values[AT], values[AT + 8 :] = 1e5, [1e4] * 50
    assert [(it.onset, it.noticed) for it in spikes_in(values)] == [(AT, AT)]


def test_with_a_value_every_fourth_step_the_last_two_updates_are_suspects():
    detector, values = SpikeDetector("loss"), curve(falling, 0)[:AT] + [1e4] * CONFIRM
    *_, spike = (detector.add(4 * number + 3, value) for number, value in enumerate(values))
    assert (spike.onset, spike.noticed) == (4 * AT - 4, 4 * AT + 3)


def test_harder_data_is_left_alone_in_a_fine_tuning_that_has_gained_little():
    assert not spikes_in([0.9 + 0.3 * math.exp(-n / 30) for n in range(AT)] + [2.1] * 50)


def test_a_gradient_norm_has_to_rise_further_than_a_loss():
    values = [1.0] * AT + [2.0 + i % 6 for i in range(20)]
    assert spikes_in(values)
    assert not spikes_in(values, "grad_norm")
    assert spikes_in([1.0] * AT + [20.0 + 10 * (i % 6) for i in range(20)], "grad_norm")


@pytest.mark.parametrize(
    ("last", "is_spike"), [([6], False), ([6, 9, 5], True), ([1e4], True), ([1e4, 2.5], False)]
)
def test_at_the_end_a_large_jump_or_three_raised_values_are_enough(last, is_spike):
    detector = SpikeDetector("loss")
    for step, value in enumerate(curve(falling, 0) + last):
        detector.add(step, value)
    assert bool(detector.at_end()) == is_spike


def test_a_detector_that_is_stored_and_loaded_at_any_step_finds_the_same():
    values, detector, found = curve(falling, 0), SpikeDetector("loss"), []
    values[AT : AT + 30] = [40 - i for i in range(30)]
    for step, value in enumerate(values):
        detector = msgspec.msgpack.decode(msgspec.msgpack.encode(detector), type=SpikeDetector)
        found += filter(None, [detector.add(step, value)])
    assert found == spikes_in(values) != []
