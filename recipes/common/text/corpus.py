"""Turn `recipe.data` into training and held-out tokens, once on each node."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from elaunch import UsageError

from ..cache import cache_folder, make_once
from .files import Files, find_files
from .reading import sentences
from .sample import write_sample
from .tokens import PAIRS_FILE, TOKENS_FILE, Text, Writer
from .vocabulary import Vocabulary, learn_vocabulary

_FORMAT = 2  # raise it when the same files would give other tokens, or the sample changes
_LEARNING_CHARACTERS = 16_000_000
_LEARNING_FILES = 256
_HELD_OUT_SHARE = 0.05
_MOST_HELD_OUT = 1_000_000  # in tokens; applies only if there are no held-out files


@dataclass(frozen=True)
class Corpus:
    train: Text
    held_out: Text
    vocabulary: Vocabulary
    description: str  # what the user should know about the data before reading any figure

    @property
    def identity(self) -> dict[str, Any]:
        """Goes into the job's state, to detect text that changed or that differs between nodes."""
        tokens = len(self.train), len(self.held_out)
        return {"vocabulary": self.vocabulary.learnt, "tokens": tokens}

    def require_same(self, restored: Mapping[str, Any]) -> None:
        if any(restored[name] != value for name, value in self.identity.items()):
            raise UsageError(
                "the text has changed since this run began: it gives another vocabulary, or "
                "another number of tokens. Put the text back, or start again with another run.name."
            )


def open_corpus(data: str | None, vocabulary_size: int, cache: str | None) -> Corpus:
    """`data` and `cache` are the recipe's settings. The same text gives the same tokens anywhere.

    Every rank calls this, before it joins the group. On each node, one rank tokenises while the
    others wait. Tokens are below 65,536, and below `vocabulary_size`, which must be at least 260.
    """
    home = cache_folder(cache, "text")
    if data is None:
        sample = make_once(home / f"sample-{_FORMAT}", lambda new: write_sample(new / "sample.txt"))
        files = find_files(str(sample))
    else:
        files = find_files(data)
    folder = make_once(
        home / _cache_key(files, vocabulary_size),
        lambda new: _tokenise(files, vocabulary_size, new),
    )
    cut, total = json.loads((folder / "split.json").read_text())
    train, held_out = Text(folder, 0, cut), Text(folder, cut, total)
    vocabulary = Vocabulary((folder / "vocabulary.bin").read_bytes())

    lines = [
        f"training on {len(train):,} tokens from {_name(files.train)}, "
        f"in a vocabulary of {len(vocabulary):,}",
        f"holding out {len(held_out):,} tokens from {_name(files.held_out) or 'the end of it'}",
    ]
    if files.unused:
        lines.append(f"not using {_name(files.unused)}")
    if data is None:
        lines.insert(0, "This is generated text: it only shows that training works.")
        lines.insert(1, "For your own, add recipe.data=FILE_OR_FOLDER and another run.name.")
    return Corpus(train, held_out, vocabulary, "\n".join(lines))


def _cache_key(files: Files, vocabulary_size: int) -> str:
    def stamp(file: Path) -> tuple[str, int, int]:
        try:
            return str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns
        except OSError as error:
            raise UsageError(f"cannot read {file}: {error.strerror}") from None

    stamps = [[stamp(file) for file in split] for split in (files.train, files.held_out)]
    return hashlib.sha256(json.dumps([_FORMAT, vocabulary_size, stamps]).encode()).hexdigest()[:24]


def _tokenise(files: Files, vocabulary_size: int, folder: Path) -> None:
    size = sum(file.stat().st_size for file in (*files.train, *files.held_out))
    print(f"tokenising {size / 1e6:,.1f} MB of text, once for this node", flush=True)
    vocabulary = learn_vocabulary(_vocabulary_sample(files.train), vocabulary_size)
    with (folder / TOKENS_FILE).open("wb") as tokens, (folder / PAIRS_FILE).open("wb") as pairs:
        writer = Writer(tokens, pairs, vocabulary.encoder())
        cut = writer.write(text for file in files.train for text in sentences(file))
        if not cut:
            raise UsageError(f"recipe.data: there is no text in {_name(files.train)}")
        total = writer.write(text for file in files.held_out for text in sentences(file))
    if not files.held_out:
        cut -= min(int(total * _HELD_OUT_SHARE), _MOST_HELD_OUT)
    (folder / "vocabulary.bin").write_bytes(vocabulary.learnt)
    (folder / "split.json").write_text(json.dumps([cut, total]))


def _vocabulary_sample(files: list[Path]) -> Iterator[str]:
    """A bounded amount of text to learn from, taken from the start of evenly spaced files."""
    chosen = files[:: math.ceil(len(files) / _LEARNING_FILES)]
    taken = 0
    for place, file in enumerate(chosen, start=1):
        for text in sentences(file):
            yield text
            taken += len(text)
            if taken > _LEARNING_CHARACTERS * place / len(chosen):
                break


def _name(files: list[Path]) -> str:
    names = ", ".join(file.name for file in files[:3])
    return f"{names} and {len(files) - 3:,} more" if len(files) > 3 else names
