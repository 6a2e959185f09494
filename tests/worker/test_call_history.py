"""How a collective fits a rank's earlier ones, and which exception is still unwinding."""

import contextlib

import pytest

from elaunch.frameworks import unwinding
from elaunch.frameworks.call_history import PastCall, fit_of
from elaunch.protocol.diagnostics import Expectation

SCRIPT = """for batch in loader:
    all_reduce()
    if odd: {}
barrier()
"""


def history(*calls, first=1):
    """Each call is an operation, its line and its step."""
    return [
        PastCall(number, name, (("train.py", line),), step, name == "barrier")
        for number, (name, line, step) in enumerate(calls, first)
    ]


def steps(start, stop):
    return [("all_reduce", 2, step) for step in range(start, stop)]


@pytest.mark.parametrize(
    ("branch", "last", "expectation"),
    [
        ("pass", ("all_reduce", 2, 20), Expectation.ON_TIME),
        ("pass", ("all_reduce", 2, 25), Expectation.OFF_TIME),
        ("all_reduce()", ("all_reduce", 3, 20), Expectation.NEW_SITE),
        ("broadcast()", ("broadcast", 3, 20), Expectation.NEW_OPERATION),
        ("barrier()", ("barrier", 3, 20), Expectation.FIRST_BARRIER),
        ("break", ("barrier", 4, 20), Expectation.FIRST_BARRIER),
        ("pass", ("barrier", 4, 20), Expectation.AFTER_LOOP),
    ],
)
def test_how_much_a_call_was_expected(tmp_path, branch, last, expectation):
    (script := tmp_path / "train.py").write_text(SCRIPT.format(branch))
    calls = [
        call._replace(site=((str(script), call.site[0][1]),))
        for call in history(*steps(0, 20), last)
    ]
    assert fit_of(calls).expectation is expectation


def test_an_extra_call_and_a_skipped_one_are_remembered():
    extra = history(*steps(0, 10), ("all_reduce", 3, 10), *steps(10, 20))
    assert fit_of(extra).firsts == (2, 11, 12)
    assert fit_of(history(*steps(0, 10), *steps(11, 20))).firsts == (2, 11)


def test_a_call_is_unexpected_if_the_one_before_it_was_left_out():
    order = [(name, line, step) for step in range(9) for line, name in enumerate("abc")]
    assert fit_of(history(*order, ("a", 0, 9))).expectation is Expectation.ON_TIME
    assert fit_of(history(*order[:-1], ("a", 0, 9))).expectation is Expectation.OFF_TIME


def test_the_oldest_calls_of_a_full_recorder_are_not_new():
    assert fit_of(history(*steps(500, 600), first=500)).firsts == ()


def test_an_exception_unwinds_until_the_script_goes_on():
    with contextlib.suppress(KeyError):
        try:
            raise KeyError("shard")
        finally:
            unwinding.note_collective()
            assert repr(unwinding.in_main_thread()) == "KeyError('shard')"
            unwinding.note_step()
            assert unwinding.in_main_thread() is None
    assert unwinding.in_main_thread() is None
