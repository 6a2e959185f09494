"""Reading Criteo's rows as people save them, and going on from the middle of a file."""

import bz2
import codecs
import gzip
import re

import numpy as np
import pytest

import elaunch
from elaunch import UsageError
from elaunch.recipes.criteo import inflate, rows
from elaunch.recipes.criteo.files import COLUMNS, inspect_file
from elaunch.recipes.criteo.parsing import NO_CATEGORY, parse
from elaunch.recipes.criteo.splits import find_splits
from elaunch.recipes.criteo.stream import Position, TrainingStream, one_pass, rows_in
from elaunch.recipes.criteo.synthetic import day_of_clicks

CLEAN = day_of_clicks(0, 60) + b"1" + b"\t" * 39 + b"\n"
LINES = CLEAN.splitlines()
HEADER = "\t".join(COLUMNS).encode() + b"\n"


@pytest.fixture
def saved(tmp_path):
    def save(content, name="day_0"):
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return save


def read(path):
    return [column.tolist() for column in parse(list(one_pass([inspect_file(path)])))]


def lines_of(batch):
    return [line for piece in batch for line in piece.lines()]


def each_field(change, text=CLEAN):
    fields = [line.split(b"\t") for line in text.splitlines()]
    return b"".join(b",".join(map(change, range(40), row)) + b"\n" for row in fields)


def test_values_are_those_that_python_reads(saved):
    fields = [line.split(b"\t") for line in LINES]
    labels, integers, categories = read(saved(CLEAN))
    assert labels == [int(row[0]) for row in fields]
    assert integers == [[int(field or 0) for field in row[1:14]] for row in fields]
    assert categories == [[int(f, 16) if f else NO_CATEGORY for f in row[14:]] for row in fields]
    assert np.min(integers) < 0


FORMS = {
    "CRLF": CLEAN.replace(b"\n", b"\r\n"),
    "BOM": codecs.BOM_UTF8 + CLEAN,
    "header": HEADER + CLEAN,
    "BOM, header and CRLF": codecs.BOM_UTF8 + (HEADER + CLEAN).replace(b"\n", b"\r\n"),
    "other names": HEADER.replace(b"I", b"int_feature_") + CLEAN,
    "numbers for names": "\t".join(map(str, range(40))).encode() + b"\n" + CLEAN,
    "repeated header": b"".join(HEADER + line + b"\n" for line in LINES),
    "no last newline": CLEAN[:-1],
    "blank lines": b"\n" + CLEAN.replace(b"\n", b"\n\n" + b"\t" * 39 + b"\n"),
    "commas": (HEADER + CLEAN).replace(b"\t", b","),
    "semicolons": CLEAN.replace(b"\t", b";"),
    "floats": each_field(lambda column, field: field + b".0" * bool(field and column < 14)),
    "quotes": each_field(lambda _, field: b'"%s"' % field, HEADER + CLEAN),
    "spaces and capitals": each_field(lambda _, field: b" " + field.upper()),
    "an id first": b"Id\t" + HEADER + b"".join(b"%d\t%s\n" % each for each in enumerate(LINES)),
    "the label last": re.sub(rb"(?m)^(\w+)\t(.*)", rb"\2\t\1", HEADER + CLEAN),
    "a trailing tab": CLEAN.replace(b"\n", b"\t\n"),
    "a trailing tab in the first row": CLEAN.replace(b"\n", b"\t\n", 1),
    "some trailing tabs": b"".join(it + b"\t" * (n % 4) + b"\n" for n, it in enumerate(LINES)),
    "trailing tabs before CRLF": CLEAN.replace(b"\n", b"\t \t\r\n"),
    "a trailing tab after CR": CLEAN.replace(b"\n", b"\r\t\n"),
    "a trailing tab in a header": HEADER.replace(b"\n", b"\t\n") + CLEAN + HEADER,
    "a trailing tab after other names": HEADER.replace(b"I", b"n")[:-1] + b"\t\n" + CLEAN,
    "trailing commas": (HEADER + CLEAN).replace(b"\t", b",").replace(b"\n", b',"",\n'),
    "a last column with no name": HEADER[:-1] + b"\t\n" + CLEAN.replace(b"\n", b"\tnote\n"),
    "gzip under any name": gzip.compress(codecs.BOM_UTF8 + CLEAN[:-1]),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(saved, monkeypatch, form):
    monkeypatch.setattr(rows, "_PIECE", 4099)
    assert read(saved(FORMS[form], "saved")) == read(saved(CLEAN))


@pytest.mark.parametrize(
    ("column", "field", "complaint"),
    [
        (0, b"2", "label is '2', not 0 or 1"),
        (0, b"", "label is '', not 0 or 1"),
        (3, b"many", "I3 is 'many', not an integer"),
        (3, b"1.5", "I3 is '1.5', not an integer"),
        (13, b"inf", "I13 is 'inf', not an integer"),
        (13, b"1" * 30, "a field has 24 characters or more"),
        (14, b"0123456g", "C1 is '0123456g', not eight hex"),
        (39, b"1.23E+71", "C26 is '1.23E+71', not eight hex"),
        (39, b"012345678", "C26 is '012345678', not eight hex"),
        (39, b"caf\xe9", "C26 is 'caf\ufffd', not eight hex"),
        (5, b"1\t2", "expected 40 fields, found 41"),
        (39, b"\t\t7", "expected 40 fields, found 42"),
        (5, b'"1', "expected 40 fields, found 6"),
        (5, b"1\r2", "it holds a stray line break"),
    ],
)
def test_a_malformed_row_is_named_by_file_and_line(saved, column, field, complaint):
    fields = LINES[0].split(b"\t")
    fields[column] = field
    path = saved(HEADER + CLEAN + b"\n" + b"\t".join(fields) + b"\n" + CLEAN)
    with pytest.raises(UsageError, match=re.escape(f"{path}, line 64: {complaint}")):
        read(path)


@pytest.mark.parametrize("extra", [b"", b"\t", b"\t\t\t"])
def test_a_first_row_keeps_its_last_empty_fields(saved, extra):
    row = b"1\t5" + b"\t" * 13 + b"0000000a" + b"\t" * 25
    assert read(saved(row + extra)) == [[1], [[5] + [0] * 12], [[10] + [NO_CATEGORY] * 25]]
    with pytest.raises(UsageError, match="line 2: expected 40 fields, found 39"):
        read(saved(row + extra + b"\n" + row[:-1]))


REFUSED = {
    "line 1: label is 'x'": b"x" + CLEAN[1:],
    "line 1: expected 40 fields, found 39.*no labels": CLEAN[2:],
    "line 62: too long": CLEAN + bytes(100_000),
    "another encoding": CLEAN.decode().encode("utf-16"),
    "CR alone": CLEAN.replace(b"\n", b"\r"),
    "is empty": b"",
    "bzip2": bz2.compress(CLEAN),
    "cut short": gzip.compress(CLEAN * 20)[:-20],
}


@pytest.mark.parametrize("complaint", REFUSED)
def test_what_cannot_be_read_is_refused_with_its_cause(saved, complaint):
    with pytest.raises(UsageError, match=f"day_0.*{complaint}"):
        read(saved(REFUSED[complaint]))


def test_days_come_in_order_and_the_last_or_the_named_one_is_held_out(saved, tmp_path):
    def names(held_out=None):
        splits = find_splits(str(tmp_path), held_out)
        return [[file.path.name for file in files] for files in (splits.train, splits.held_out)]

    saved(b"about these files", "readme.txt")
    with pytest.raises(UsageError, match="holds no data files"):
        names()
    for day in (10, 2, 9):
        saved(CLEAN, f"day_{day}")
    assert names() == [["day_2", "day_9"], ["day_10"]]
    assert names(f"{tmp_path}/day_9") == [["day_2", "day_10"], ["day_9"]]
    with pytest.raises(UsageError, match="leaves nothing"):
        names(str(tmp_path))
    saved(CLEAN, "a_test.tsv")
    assert names() == [["day_2", "day_9", "day_10"], ["a_test.tsv"]]
    saved(gzip.compress(CLEAN), "day_2.gz")
    with pytest.raises(UsageError, match="both day_2 and"):
        names()


def test_an_only_file_gives_each_row_to_one_split_also_after_a_resume(saved):
    splits = find_splits(str(saved(FORMS["blank lines"])), None)
    assert lines_of(one_pass(splits.held_out)) == LINES[15::16]
    assert lines_of(one_pass(splits.held_out, limit=2)) == LINES[15:32:16]
    first = TrainingStream(splits.train, 29, Position())
    seen = first.batch(0) + TrainingStream(splits.train, 29, first.position).batch(1)
    assert lines_of(seen) == [line for line in LINES if line not in LINES[15::16]]


def test_a_stream_resumed_at_any_step_goes_on_alike_over_files_and_epochs(saved, monkeypatch):
    monkeypatch.setattr(rows, "_PIECE", 4099)
    forms = ("BOM, header and CRLF", "gzip under any name", "no last newline")
    files = [inspect_file(saved(FORMS[form], form)) for form in forms]
    calm, position = TrainingStream(files, 3, Position()), Position()
    for step in range(70):
        resumed = TrainingStream(files, 3, position)
        expected = (LINES * 4)[3 * step : 3 * step + 3]
        assert lines_of(calm.batch(step)) == lines_of(resumed.batch(step)) == expected
        assert resumed.position == calm.position
        position = resumed.position


def test_a_skipped_step_takes_its_rows_with_it(saved):
    stream = TrainingStream([inspect_file(saved(CLEAN))], 5, Position())
    stream.batch(0)
    assert lines_of(stream.batch(2)) == LINES[10:15]


def test_shares_make_up_a_batch_that_spans_files(saved):
    batch = TrainingStream([inspect_file(saved(CLEAN))], 100, Position()).batch(0)
    shares = [rows_in(batch, range(*ends)) for ends in ((0, 34), (34, 67), (67, 67), (67, 100))]
    assert [len(parse(share).labels) for share in shares] == [34, 33, 0, 33]
    assert [line for share in shares for line in lines_of(share)] == (LINES * 2)[:100]


@pytest.mark.parametrize("pack", [bytes, lambda text: gzip.compress(text, 1)], ids=["plain", "gz"])
def test_a_stored_position_needs_none_of_the_data_before_it(saved, tmp_path, monkeypatch, pack):
    monkeypatch.setattr(inflate, "SPACING", inflate._CHUNK)
    text = day_of_clicks(1, 10_000)
    packed = pack(text + b"oops\n")
    files = [inspect_file(saved(packed))]
    stream = TrainingStream(files, 1000, Position())
    stream.batch(8)
    elaunch.save(stream.position, tmp_path / "position")

    saved(bytes(len(packed) // 2) + packed[len(packed) // 2 :])
    resumed = TrainingStream(files, 1000, elaunch.load(tmp_path / "position", Position()))
    assert lines_of(resumed.batch(9)) == text.splitlines()[9000:]
    stream.batch(9)
    assert resumed.position == stream.position
    with pytest.raises(UsageError, match="line 10001: expected 40 fields, found 1"):
        parse(list(rows.read_rows(files[0], resumed.position.bookmark)))


def test_a_file_may_be_mended_after_the_position_but_not_before(saved):
    stream = TrainingStream([inspect_file(saved(CLEAN))], 5, Position())
    stream.batch(0)

    def resume(lines, name="day_0"):
        file = inspect_file(saved(b"\n".join(lines), name))
        return lines_of(TrainingStream([file], 5, stream.position).batch(1))

    assert resume(LINES[:5] + LINES[6:]) == LINES[6:11]
    for changed in (LINES[1:], LINES[:3]):
        with pytest.raises(UsageError, match="has changed at or before line 5"):
            resume(changed)
    with pytest.raises(UsageError, match="was reading day_0"):
        resume(LINES, "day_1")


def test_files_with_no_rows_are_refused_and_not_read_for_ever(saved):
    with pytest.raises(UsageError, match="no rows to train on"):
        TrainingStream([inspect_file(saved(HEADER))], 5, Position()).batch(0)
