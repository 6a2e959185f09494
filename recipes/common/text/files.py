"""Which files `recipe.data` stands for, and which of them are held out."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from elaunch import UsageError

_SUFFIXES = (".txt", ".text", ".md", ".tokens", ".raw", "")
_README_OR_LICENSE = re.compile(r"(readme|licen[cs]e)(\.|$)", re.IGNORECASE)
# valid.txt, wiki.valid.tokens, stories-valid.txt and valid/1.txt, but not valid-reasons.txt.
_SPLIT = r"(^|[/._-])({})([-_]?\d+(-of-\d+)?)?([./]|$)"  # perhaps with a shard's number
_VALIDATION = re.compile(_SPLIT.format("valid|validation|val|dev"), re.IGNORECASE)
_TEST = re.compile(_SPLIT.format("test"), re.IGNORECASE)
_CHOICES = "Give a UTF-8 text file or a folder of them, or leave it out for a generated sample."


@dataclass(frozen=True)
class Files:
    train: list[Path]
    held_out: list[Path]  # if empty, the end of the training text is held out
    unused: list[Path]


def find_files(data: str) -> Files:
    """The files in an order that is the same on every node. Reads none of them."""
    if not data:
        raise UsageError(f"recipe.data is empty. {_CHOICES}")
    root = Path(data).expanduser()
    if os.path.isfile(root):
        return Files([root], [], [])
    if not os.path.isdir(root):
        raise UsageError(f"recipe.data: there is no file or folder {root}. {_CHOICES}")

    found = _visible_files(root)
    texts = [file for file in found if _is_text(file)]
    if not texts:
        raise UsageError(
            f"recipe.data: {root} holds no text file ({', '.join(filter(None, _SUFFIXES))} or no "
            "suffix, plain or .gz). Rename the files, or give one file of any name."
        )
    train: list[Path] = []
    validation: list[Path] = []
    test: list[Path] = []
    for file in texts:
        name = str(file.relative_to(root))
        split = validation if _VALIDATION.search(name) else test if _TEST.search(name) else train
        split.append(file)
    # The first split that exists is trained on, and the next one is held out.
    train, held_out, *_ = [*filter(None, (train, validation, test)), []]
    return Files(train, held_out, sorted({*found} - {*train, *held_out}))


def _visible_files(root: Path) -> list[Path]:
    def refuse(error: OSError) -> NoReturn:
        raise UsageError(f"recipe.data: cannot read {error.filename}: {error.strerror}") from None

    found = []
    for folder, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(folder, name) for name in names if not name.startswith(".")]
    return sorted(found)


def _is_text(file: Path) -> bool:
    name = file.name.lower().removesuffix(".gz")
    return Path(name).suffix in _SUFFIXES and not _README_OR_LICENSE.match(name)
