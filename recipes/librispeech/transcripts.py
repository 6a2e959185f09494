"""Read a *.trans.txt file: on each line, an utterance's name and then its words."""

import json
from dataclasses import dataclass
from pathlib import Path

from elaunch import UsageError

from .text import normalize


@dataclass(frozen=True)
class Line:
    number: int
    name: str
    text: str


def read_transcript(path: Path) -> list[Line]:
    lines: dict[str, Line] = {}
    for number, raw in enumerate(_read_text(path).splitlines(), start=1):
        # Files that were joined together have byte-order marks beyond their first line.
        fields = raw.replace("\N{BYTE ORDER MARK}", "").split(maxsplit=1)
        if not fields:
            continue
        name = fields[0]
        try:
            text = normalize("".join(fields[1:]))
        except ValueError as error:
            raise UsageError(f"{path}, line {number}: {error}") from None
        if not text:
            raise UsageError(
                f"{path}, line {number}: no words follow {name!r}. Add them, or remove the line."
            )
        if name in lines:
            raise UsageError(
                f"{path}, line {number}: {name} is already on line {lines[name].number}. "
                "Remove one of the two."
            )
        lines[name] = Line(number, name, text)
    return list(lines.values())


def _read_text(path: Path) -> str:
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:  # zero bytes decode, but only a binary file holds them
        raise UsageError(f"{path} is not UTF-8 text. Save it again as UTF-8.")
    return text
