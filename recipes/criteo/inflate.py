"""Read gzip from the middle, with nothing but Python's zlib.

Inflating can start where a deflate block begins, given the 32 KiB of text before it. zlib's C
interface reports those places and can start at any bit; Python's does neither. So:

- A block is found by its header, a Huffman table of dozens of bytes that yields no text. Each bit
  shortly before such bytes is tried, and accepted only if it yields exactly the text that follows.
- To start within a byte, empty blocks are put in front until they end on the right bit.

An entry holds the CRC so far, so a file that is read from the middle is still checked at its end.
"""

import contextlib
import zlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import BinaryIO

SPACING = 8 << 20  # compressed bytes between searches for an entry
_CHUNK = 256 << 10  # divides SPACING, and spans a few blocks
_WINDOW = 32 << 10
_STRIDE = 8  # bytes; a symbol takes 6 at most, so only a header can be this long and yield nothing
_LANDMARK = 32

# Each field's value and width in bits. The total, 93, is odd, so 0 to 7 copies can end on any bit.
_EMPTY_BLOCK = (
    (0b100, 3),  # not the last block; it has its own Huffman table
    (0, 10),  # 257 literal codes and 1 distance code
    (15, 4),  # 19 code-length codes,
    (1 << 3 * 2 | 1 << 3 * 17, 3 * 19),  # of which "repeat zero" and "length 1" take a bit each
    (127 << 1 | 1, 8),  # 138 literals are unused,
    (107 << 1 | 1, 8),  # and so are the other 118
    (0, 2),  # the end of the block and the distance have length 1
    (0, 1),  # the end of the block
)


@dataclass(frozen=True)
class Entry:
    """A place where inflating can begin. With no window, it is the start of a gzip member."""

    bit: int = 0  # in the compressed file
    landmark: bytes = b""  # the compressed bytes there, which show that the file is the same
    offset: int = 0  # in the text
    window: bytes = b""  # the member's text just before
    crc: int = 0  # of all of the member's text before


START = Entry()


def inflate(file: BinaryIO, entry: Entry) -> Iterator[tuple[Entry, int, bytes]]:
    """The text from `entry` on, in pieces, each with the last entry before it and its offset.

    A file that was recompressed since `entry` was recorded is read from its start.
    """
    if _peek(file, entry.bit // 8, len(entry.landmark)) != entry.landmark:
        entry = START
    while True:
        end, offset = yield from _inflate_member(file, entry)
        landmark = _peek(file, end, _LANDMARK)
        if not landmark.strip(b"\0"):  # some tools pad a file with zeros
            return
        entry = Entry(8 * end, landmark, offset)


def _inflate_member(
    file: BinaryIO, entry: Entry
) -> Generator[tuple[Entry, int, bytes], None, tuple[int, int]]:
    """Returns where the member ends, in the file and in the text."""
    at, offset, window, crc = entry.bit // 8, entry.offset, entry.window, entry.crc
    if entered_midway := bool(window):
        inflater = _enter(window, entry.bit % 8, entry.landmark[0])
        at += 1
    else:
        inflater = zlib.decompressobj(wbits=16 + zlib.MAX_WBITS)

    while not inflater.eof:
        # Chunks are aligned in the file, so the entries are the same wherever reading began.
        packed = _peek(file, at, _CHUNK - at % _CHUNK)
        if not packed:
            raise EOFError("it ends within its compressed data")
        searcher = inflater.copy() if window and at % SPACING == 0 else None
        text = inflater.decompress(packed)
        if searcher and (found := _find_block(searcher, window, packed, text)):
            bit, length = found
            before, text = text[:length], text[length:]
            yield entry, offset, before
            offset, window, crc = _advance(offset, window, crc, before)
            entry = Entry(8 * at + bit, packed[bit // 8 :][:_LANDMARK], offset, window, crc)
        yield entry, offset, text
        offset, window, crc = _advance(offset, window, crc, text)
        at += len(packed) - len(inflater.unused_data)

    if entered_midway:  # so zlib saw no header, and expects no trailer
        trailer = _peek(file, at, 8)
        if len(trailer) < 8 or int.from_bytes(trailer[:4], "little") != crc:
            raise zlib.error("incorrect data check")
        at += 8
    return at, offset


def _advance(offset: int, window: bytes, crc: int, text: bytes) -> tuple[int, bytes, int]:
    return offset + len(text), (window + text[-_WINDOW:])[-_WINDOW:], zlib.crc32(text, crc)


def _find_block(
    searcher: "zlib._Decompress", window: bytes, packed: bytes, text: bytes
) -> tuple[int, int] | None:
    """The bit of `packed` where a block begins, and how much of `text` comes before it."""
    length = 0
    for start in range(0, len(packed), _STRIDE):
        more = len(searcher.decompress(packed[start : start + _STRIDE]))
        length += more
        if len(text) - length < _WINDOW:  # too little text is left to verify a candidate
            break
        if more:
            continue
        window_there, rest = (window + text[:length])[-_WINDOW:], text[length:]
        # The last symbol ended in the stride before, and an end-of-block code takes under 2 bytes.
        for bit in range(8 * max(0, start - _STRIDE), 8 * (start + 2)):
            with contextlib.suppress(zlib.error):
                trial = _enter(window_there, bit % 8, packed[bit // 8])
                if trial.decompress(memoryview(packed)[bit // 8 + 1 :]) == rest:
                    return bit, length
    return None


def _enter(window: bytes, bit: int, first_byte: int) -> "zlib._Decompress":
    """An inflater that has been fed `first_byte` from `bit` up, as the start of a block."""
    lead, width = 0, 0
    while width % 8 != bit:
        for value, bits in _EMPTY_BLOCK:
            lead, width = lead | value << width, width + bits
    inflater = zlib.decompressobj(wbits=-zlib.MAX_WBITS, zdict=window)
    inflater.decompress((lead | first_byte >> bit << width).to_bytes(width // 8 + 1, "little"))
    return inflater


def _peek(file: BinaryIO, at: int, length: int) -> bytes:
    file.seek(at)
    return file.read(length)
