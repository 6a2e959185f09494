"""Find the files of a LibriSpeech tree: <split>/<speaker>/<chapter>/{*.flac,*.trans.txt}."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from elaunch import UsageError


@dataclass(frozen=True)
class Splits:
    train: list[Path]
    held_out: list[Path]


def find_splits(folder: Path) -> Splits:
    """Train on every train split and hold out the dev splits, or without any, the test splits.

    `folder` may also be the tree's parent, or the one split to train on. Only the first chapter
    of each split is looked at, so this is quick on a corpus of any size.
    """
    folder = Path(os.path.abspath(folder.expanduser()))
    tree = folder / "LibriSpeech" if (folder / "LibriSpeech").is_dir() else folder
    train = _splits_named("train", tree, [])
    if not train and _is_split(folder):
        tree, train = folder.parent, [folder]
    held_out = _splits_named("dev", tree, train) or _splits_named("test", tree, train)
    if train:
        return Splits(train, held_out)
    if held_out:
        raise UsageError(
            f"recipe.data: {tree} has no train split. Add one, or to train on "
            f"{held_out[0].name}, give that folder: recipe.data={held_out[0]}"
        )
    raise UsageError(
        f"recipe.data: {folder} holds no LibriSpeech data. Expected files such as "
        "train-clean-5/19/198/19-198.trans.txt, with the FLAC files beside them. "
        "recipe.data=mini downloads a small set."
    )


def chapters(split: Path) -> Iterator[Path]:
    """The split's chapter folders, in the same order on every machine."""
    for speaker in _subfolders(split):
        yield from _subfolders(speaker)


def files_ending(suffix: str, folder: Path) -> list[Path]:
    # Hidden files are left out: macOS puts a "._" file beside each file that it copies.
    names = (name for name in os.listdir(folder) if not name.startswith("."))
    return [folder / name for name in sorted(names) if name.endswith(suffix)]


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in files_ending("", folder) if path.is_dir()]


def _is_split(folder: Path) -> bool:
    return any(files_ending(".trans.txt", chapter) for chapter in chapters(folder))


def _splits_named(prefix: str, tree: Path, taken: list[Path]) -> list[Path]:
    named = (path for path in _subfolders(tree) if path.name.lower().startswith(prefix))
    return [path for path in named if path not in taken and _is_split(path)]
