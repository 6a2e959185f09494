"""Builds HTML. Every plain string is escaped, and only the output of `tag` is markup."""

import html
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from elaunch.protocol.text import encodable, printable
from elaunch.system.redaction import quote

_LONGEST_TEXT = 100_000
_REORDERING = re.compile("[\u202a-\u202e\u2066-\u2069]")  # these would reverse the surrounding text


class Html(str):
    """Markup, which is not escaped again."""

    @property
    def size(self) -> int:
        return len(self.encode())


Content: TypeAlias = "str | Iterable[Content] | None"


def text(value: str, most: int = _LONGEST_TEXT) -> Html:
    """Return at most `most` characters, with secrets masked and control characters escaped."""
    shown = printable(encodable(quote(value, most)))
    return Html(html.escape(_REORDERING.sub(lambda it: ascii(it[0])[1:-1], shown), quote=False))


def join(*content: Content) -> Html:
    return Html("".join(_pieces(content)))


def tag(name: str, *content: Content, **attributes: object) -> Html:
    """`name` may be followed by classes, as in `p.note`. Attributes are not for users' text."""
    element, *classes = name.split(".")
    written = "".join(
        f' {key.replace("_", "-")}="{html.escape(str(value))}"'
        for key, value in ({"class": " ".join(classes) or None} | attributes).items()
        if value is not None
    )
    return Html(f"<{element}{written}>{join(content)}</{element}>")


def section(name: str, title: str, *content: Content) -> Html:
    return tag("section", tag("h2", title), content, id=name)


def note(*content: Content) -> Html:
    return tag("p.note", content)


def table(columns: Sequence[str], rows: Iterable[Sequence[Content]]) -> Html:
    """A column's title may be followed by classes, as in `Step.number`."""
    titles, _, classes = zip(*(column.partition(".") for column in columns), strict=True)

    def row(cell: str, values: Sequence[Content]) -> Html:
        pairs = zip(classes, values, strict=True)
        return tag("tr", (tag(f"{cell}.{kind}" if kind else cell, it) for kind, it in pairs))

    body = tag("tbody", (row("td", values) for values in rows))
    return tag("div.scrolls", tag("table", tag("thead", row("th", titles)), body))


def folded(title: str, *content: Content) -> Html:
    return tag("details.more", tag("summary", title), content)


def long_table(columns: Sequence[str], rows: Sequence[Sequence[Content]], shown: int) -> Html:
    """A table whose rows after the first `shown` are folded away."""
    if len(rows) <= shown + 2:
        return table(columns, rows)
    rest = folded(f"{len(rows) - shown:,} more", table(columns, rows[shown:]))
    return join(table(columns, rows[:shown]), rest)


def legend(keys: Iterable[tuple[str, Content]]) -> Html:
    """`keys` maps each swatch's class to its meaning."""
    return tag("ul.legend", (tag("li", tag(f"i.{kind}"), meaning) for kind, meaning in keys))


def moment(when: float) -> str:
    return time.strftime("%b %d %H:%M:%S", time.localtime(when))


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def _pieces(content: Iterable[Content]) -> Iterator[str]:
    for item in content:
        if isinstance(item, str):
            yield item if isinstance(item, Html) else text(item)
        elif item is not None:
            yield from _pieces(item)
