"""Entering a gzip file in the middle."""

import gzip
import io
import subprocess
import zlib

import pytest

from elaunch.recipes.criteo import inflate
from elaunch.recipes.criteo.synthetic import day_of_clicks

TEXT = day_of_clicks(0, 12_000)


@pytest.fixture(autouse=True)
def close_entries(monkeypatch):
    monkeypatch.setattr(inflate, "_CHUNK", 1 << 17)
    monkeypatch.setattr(inflate, "SPACING", 1 << 17)


def flushed(text):
    """As pigz writes: blocks of text with empty stored ones between them."""
    packer = zlib.compressobj(1, wbits=31)
    parts = (text[start : start + 100_000] for start in range(0, len(text), 100_000))
    packed = [packer.compress(part) + packer.flush(zlib.Z_SYNC_FLUSH) for part in parts]
    return b"".join(packed) + packer.flush()


def joined(text):
    halves = text[:1_000_001], b"", text[1_000_001:]
    return b"".join(gzip.compress(half, 1) for half in halves) + bytes(100)


PACKERS = {
    "zlib": lambda text: gzip.compress(text, 4),
    "gzip": lambda text: subprocess.check_output(["gzip", "-1"], input=text),
    "flushed": flushed,
    "joined and padded": joined,
}


def read(packed, entry=inflate.START):
    pieces = list(inflate.inflate(io.BytesIO(packed), entry))
    return list(dict.fromkeys(entry for entry, _, _ in pieces)), b"".join(p for _, _, p in pieces)


@pytest.mark.parametrize("packer", PACKERS)
def test_an_entry_gives_the_rest_of_the_text_without_what_came_before(packer):
    packed = PACKERS[packer](TEXT)
    entries, text = read(packed)
    assert text == TEXT
    assert len(entries) > 6
    for index in (1, len(entries) // 2, len(entries) - 1):
        entry = entries[index]
        blanked = bytes(entry.bit // 8) + packed[entry.bit // 8 :]
        assert read(blanked, entry) == (entries[index:], TEXT[entry.offset :])


def test_a_block_can_begin_at_any_bit_of_a_byte(monkeypatch):
    monkeypatch.setattr(inflate, "_CHUNK", 1 << 15)
    monkeypatch.setattr(inflate, "SPACING", 1 << 15)
    packer = zlib.compressobj(1, wbits=31, memLevel=6)
    packed = packer.compress(TEXT) + packer.flush()
    by_bit = {entry.bit % 8: entry for entry in read(packed)[0][1:]}
    assert len(by_bit) == 8
    for entry in by_bit.values():
        _, offset, piece = next(inflate.inflate(io.BytesIO(packed), entry))
        assert piece
        assert piece == TEXT[offset : offset + len(piece)]


def test_damage_is_found_also_after_entering_in_the_middle():
    packed = gzip.compress(TEXT, 1)
    entry = read(packed)[0][-1]
    assert entry.window
    with pytest.raises(zlib.error, match="data check"):
        read(packed[:-8] + bytes(4) + packed[-4:], entry)
    with pytest.raises(EOFError):
        read(packed[:-100], entry)


def test_a_file_that_is_merely_stored_or_was_compressed_anew_is_read_from_its_start():
    entry = read(gzip.compress(TEXT, 1))[0][-1]
    assert read(gzip.compress(TEXT, 0), entry) == ([inflate.START], TEXT)
