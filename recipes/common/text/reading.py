"""Read a text file as a stream of sentences, in bounded memory however long its lines are."""

import gzip
import re
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from elaunch import UsageError

LONGEST_LINE = 1 << 16  # in characters; a longer one is read as several

# Undecodable bytes arrive as surrogates. UTF-16 with no byte-order mark decodes, but holds NULs.
_NOT_UTF8 = re.compile("[\0\udc80-\udcff]")
_INVISIBLE = re.compile("[\ufeff\u200b\u00ad\x1a]")
_SENTENCE_END = re.compile(
    r"""(?:(?<=[.!?])|(?<=[.!?]["'\u201d\u2019)])) (?![a-z])|(?<=[\u3002\uff01\uff1f])"""
)


def sentences(file: Path) -> Iterator[str]:
    """Each sentence, with single spaces, and "" where a document ends.

    A line's end also ends a sentence. A blank line or the file's end ends a document.
    """
    for line in _lines(file):
        clean = " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", line)).split())
        if clean:
            yield from filter(None, map(str.strip, _SENTENCE_END.split(clean)))
        else:
            yield ""
    yield ""


def _lines(file: Path) -> Iterator[str]:
    number, rest = 1, ""
    try:
        with _open(file) as stream:
            while part := stream.readline(LONGEST_LINE):
                if found := _NOT_UTF8.search(part):
                    raise _another_encoding(file, number, found[0])
                line, rest = rest + part, ""
                if part.endswith("\n"):
                    number += 1
                elif len(part) == LONGEST_LINE:  # the last word may go on in the next part
                    whole_words, _, last = line.rstrip().rpartition(" ")
                    cut = len(whole_words) if whole_words.strip() and last else len(line)
                    line, rest = line[:cut], line[cut:]
                yield line
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"cannot read {file}: {getattr(error, 'strerror', '') or error}") from None
    yield rest


def _open(file: Path) -> TextIO:
    if file.suffix.lower() == ".gz":
        return gzip.open(file, "rt", encoding="utf-8-sig", errors="surrogateescape")
    return file.open(encoding="utf-8-sig", errors="surrogateescape")


def _another_encoding(file: Path, number: int, character: str) -> UsageError:
    return UsageError(
        f"{file}, line {number} is not UTF-8 (byte 0x{ord(character) & 0xFF:02x}): the file is in "
        "another encoding, such as WINDOWS-1252 or UTF-16, or is not plain text. Save it as "
        "UTF-8, or convert it with `iconv -f ENCODING -t UTF-8`."
    )
