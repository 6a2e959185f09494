"""Hydra overrides as people type them."""

import re

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from elaunch.config import limits
from elaunch.protocol.errors import UsageError

_PLAIN = re.compile(r"[\w./:-]*", re.ASCII)
_ITEM = re.compile(r"""\s*(?:'([^']*)'|"([^"]*)"|([^,]*?))\s*(?:,|\Z)""")


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def parse(override: str) -> Override | None:
    """None for a text that Hydra would want in quotes."""
    try:
        return OverridesParser.create().parse_override(override)
    except HydraException:
        return None
    except RecursionError:
        raise UsageError(f"{key_of(override)}: {limits.TOO_DEEP}") from None


def tidy(override: str, is_text: bool) -> str:
    """Quote a value that Hydra's grammar would refuse or misread: `/data/naïve (2)`, `007`."""
    key, equals, value = override.partition("=")
    if not equals or value == "null" or (not is_text and _PLAIN.fullmatch(value)):
        return override
    quoted_already = value[:1] in "'\"" and value[-1:] == value[:1] and len(value) > 1
    if quoted_already or not is_text:
        parsed = parse(override)
        if parsed and not parsed.is_sweep_override():
            return override
    return f"{key}={_quoted(value)}"


def tidy_list(override: str) -> str:
    """A list of texts, with or without its brackets: `[a, b]`, `a,b` or `a`."""
    key, _, value = override.partition("=")
    inner = value[1:-1] if value.startswith("[") and value.endswith("]") else value
    items = ["".join(parts) for parts in _ITEM.findall("" if inner == "null" else inner)]
    return f"{key}=[{','.join(_quoted(item) for item in items if item)}]"


def _quoted(value: str) -> str:
    # In Hydra's quotes, a backslash is special only before a quote.
    escaped = re.sub(r"(\\*)('|\Z)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), value)
    return f"'{escaped}'"
