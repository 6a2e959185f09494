"""Loads the known causes of failure: the user's file, and then the packaged one."""

from pathlib import Path
from typing import Any, get_args

import msgspec
import yaml

from elaunch.config import recipes, yaml_files
from elaunch.protocol.diagnostics import Cause
from elaunch.protocol.errors import UsageError, did_you_mean

_MAX_CAUSES = 200
_KINDS = get_args(Cause.__annotations__["kind"])
_SHAPE = "each cause starts with `- name:`, and has `contains:` and `advice:`"


def load(own: Path | None) -> tuple[Cause, ...]:
    """A user's cause replaces a packaged one of the same name."""
    theirs = _read(own) if own else []
    names = {cause.name for cause in theirs}
    packaged = _read(recipes.PACKAGED / "causes.yaml")
    return (*theirs, *(cause for cause in packaged if cause.name not in names))


def _read(file: Path) -> list[Cause]:
    # Read every scalar as text, so that `contains: 0x1f` is not a number.
    listed = yaml_files.parse_yaml(file, yaml_files.read_yaml_text(file), yaml.BaseLoader) or []
    if not isinstance(listed, list):
        raise UsageError(f"{file} must hold a list: {_SHAPE}")
    if len(listed) > _MAX_CAUSES:
        raise UsageError(f"{file} has {len(listed)} causes, over the limit of {_MAX_CAUSES}")
    causes = [_cause(entry, f"{file}, cause {n}") for n, entry in enumerate(listed, 1)]
    names = [cause.name for cause in causes]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise UsageError(f"{file} has two causes named {twice}; give each its own name")
    return causes


def _cause(entry: Any, where: str) -> Cause:
    if not isinstance(entry, dict):
        raise UsageError(f"{where} is not valid: {_SHAPE}")
    known = Cause.__struct_fields__
    for key, value in entry.items():
        if key not in known:
            hint = did_you_mean(key, known) or f" There are {', '.join(known)}."
            raise UsageError(f"{where}: there is no field {key}.{hint}")
        if key in ("contains", "cleared_by"):
            entry[key] = _phrases(value, f"{where}: {key}")
        elif key == "kind" and value not in _KINDS:
            raise UsageError(f"{where}: kind takes {', '.join(_KINDS)}, not {value!r}")
        elif key in ("fatal", "secondary") and isinstance(value, str):
            entry[key] = {"yes": True, "no": False}.get(value.lower(), value)
    try:
        # Convert through bytes, which rejects half of a surrogate pair.
        return msgspec.msgpack.decode(msgspec.msgpack.encode(entry), type=Cause, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise UsageError(f"{where} is not valid: {error}") from None


def _phrases(value: Any, where: str) -> list[str]:
    phrases = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(phrase, str) for phrase in phrases):
        raise UsageError(f"{where} takes words from a log line; put any with a colon in quotes")
    return [phrase.strip() for phrase in phrases]
