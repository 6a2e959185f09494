"""Which of the user's files are trained on, in what order, and which rows are held out."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from elaunch import UsageError

from .files import HELD_OUT_EVERY, DataFile, inspect_file, reading

_NOT_DATA = re.compile(r"[._]|readme|licen[cs]e|.*\.(md|md5|sha\d*|json)$", re.IGNORECASE)
_HELD_OUT = re.compile(r"(.*[-_.])?(test|val|valid|validation|dev|eval)(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class Splits:
    train: list[DataFile]
    held_out: list[DataFile]


def find_splits(data: str, held_out: str | None) -> Splits:
    files = _find_files("recipe.data", data)
    if held_out is not None:
        scored = _find_files("recipe.held_out", held_out)
    elif len(files) == 1:
        return Splits([replace(files[0], part="training")], [replace(files[0], part="held-out")])
    else:
        named = [file for file in files if _HELD_OUT.match(file.path.name)]
        scored = named if 0 < len(named) < len(files) else files[-1:]
    scored_paths = {file.path.resolve() for file in scored}
    train = [file for file in files if file.path.resolve() not in scored_paths]
    if not train:
        raise UsageError("recipe.held_out leaves nothing of recipe.data to train on. Remove it.")
    return Splits(train, scored)


def describe(files: list[DataFile]) -> str:
    first, last = files[0].path.name, files[-1].path.name
    if len(files) > 1:
        return f"{len(files):,} files, {first} to {last}"
    some = f"every {HELD_OUT_EVERY}th row of {first}"
    return {"whole": first, "training": f"all but {some}", "held-out": some}[files[0].part]


def _find_files(setting: str, given: str) -> list[DataFile]:
    advice = "Give a file of Criteo's rows, plain or gzip, or a folder of them."
    place = Path(given).expanduser()
    with reading(place):
        if given and place.is_file():
            return [inspect_file(place)]
        if not (given and place.is_dir()):
            raise UsageError(f"{setting}: there is no file or folder {given!r}. {advice}")
        paths = [p for p in place.iterdir() if not p.is_dir() and not _NOT_DATA.match(p.name)]
    if not paths:
        raise UsageError(f"{setting}: {place} holds no data files. {advice}")
    ((name, copies),) = Counter(path.name.removesuffix(".gz") for path in paths).most_common(1)
    if copies > 1:
        raise UsageError(f"{setting}: {place} holds both {name} and {name}.gz. Move one away.")
    return [inspect_file(path) for path in sorted(paths, key=_numbers_by_value)]


def _numbers_by_value(path: Path) -> tuple[str, str]:
    """So that day_2 comes before day_10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name), path.name
