"""Checks and quotes Hydra overrides, so that they work as people type them."""

import re
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from elaunch.config import limits, settings
from elaunch.protocol.errors import UsageError, did_you_mean
from elaunch.protocol.text import shorten

LONGEST_KEY = 60  # in a message

_PLAIN = re.compile(r"[\w./:-]*", re.ASCII)
_ITEM = re.compile(r"""\s*(?:'([^']*)'|"([^"]*)"|([^,]*?))\s*(?:,|\Z)""")


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def parse(override: str) -> Override | None:
    """Return None for text that Hydra accepts only in quotes."""
    try:
        return OverridesParser.create().parse_override(override)
    except HydraException:
        return None
    except RecursionError:
        raise UsageError(f"{key_of(override)}: {limits.TOO_DEEP}") from None


def checked(word: str, defaults: dict[str, Any]) -> str:
    key = key_of(word)
    if key.count(".") > limits.MAX_DEPTH:
        raise UsageError(f"{shorten(key, LONGEST_KEY)}: {limits.TOO_DEEP}")
    adds_to_recipe = key.startswith("recipe.") and word.startswith("+")
    is_group = "." not in key
    if is_group or (key not in defaults and not adds_to_recipe):
        raise unknown_setting(key, defaults)
    if word.startswith("~") and not key.startswith("recipe."):
        raise UsageError(f"{key} cannot be removed; leave it out to get its default")
    typed = dict(settings.fields()).get(key)
    if typed and typed.type == list[str]:
        return _quote_list(word.lstrip("+"))
    is_text = typed.type in (str, str | None) if typed else isinstance(defaults.get(key), str)
    counts = typed.type in (int, int | None, int | str) if typed else type(defaults.get(key)) is int
    if counts and re.fullmatch(r"\d+e\d", value := word.partition("=")[2]):
        word = f"{key}={float(value):.0f}"
    return quote(word.lstrip("+") if key in defaults else word, is_text)


def unknown_setting(key: str, known: dict[str, Any] | list[str]) -> UsageError:
    leaves = [name for name in known if "." in name]
    same_name = [name for name in leaves if key in name.split(".")]
    hint = f" Did you mean {same_name[0]}?" if same_name else did_you_mean(key, leaves)
    if key.startswith("recipe.") and not any(name.startswith("recipe.") for name in known):
        hint = " Choose a recipe with +recipe=NAME."
    hint = hint or " See `elaunch --help-settings`. Arguments for a script go after its name."
    return UsageError(f"there is no setting {key}.{hint}")


def quote(override: str, is_text: bool) -> str:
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


def _quote_list(override: str) -> str:
    """Quote a list of strings, with or without its brackets: `[a, b]`, `a,b` or `a`."""
    key, _, value = override.partition("=")
    inner = value[1:-1] if value.startswith("[") and value.endswith("]") else value
    items = ["".join(parts) for parts in _ITEM.findall("" if inner == "null" else inner)]
    return f"{key}=[{','.join(_quoted(item) for item in items if item)}]"


def _quoted(value: str) -> str:
    # In Hydra's quotes, a backslash is special only before a quote.
    escaped = re.sub(r"(\\*)('|\Z)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), value)
    return f"'{escaped}'"
