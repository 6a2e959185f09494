"""List a corpus's utterances. The audio stays on disk until a batch needs it."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from elaunch import UsageError
from elaunch.recipes.common.cache import make_once

from .audio import SAMPLE_RATE, count_samples
from .layout import Splits, chapters, files_ending
from .transcripts import read_transcript


@dataclass(frozen=True, slots=True)
class Utterance:
    path: str  # not a Path: making one for each of the corpus's 281,241 files takes seconds
    text: str
    samples: int


@dataclass(frozen=True)
class Corpus:
    train: list[Utterance]
    held_out: dict[str, list[Utterance]]


def read_corpus(splits: Splits, cache: Path) -> Corpus:
    return Corpus(
        train=[utterance for split in splits.train for utterance in read_split(split, cache)],
        held_out={split.name: read_split(split, cache) for split in splits.held_out},
    )


def read_split(split: Path, cache: Path) -> list[Utterance]:
    """The split's utterances, sorted by path so that the order of lines does not matter."""
    texts: dict[str, str] = {}
    digest = hashlib.sha256()
    try:
        for chapter in chapters(split):
            texts |= _read_chapter(chapter)
            digest.update(str(chapter.stat().st_mtime_ns).encode())
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from None
    if not texts:
        raise UsageError(f"{split} holds no utterances. Restore its files, or remove it.")
    paths = sorted(texts)
    digest.update(os.fsencode("\n".join(paths)))

    # Opening every file of a large corpus takes minutes, so the lengths are cached.
    def measure(folder: Path) -> None:
        np.save(folder / "samples.npy", [count_samples(path) for path in paths])

    index = make_once(cache / "lengths" / digest.hexdigest()[:32], measure)
    lengths = np.load(index / "samples.npy").tolist()
    return [Utterance(path, texts[path], n) for path, n in zip(paths, lengths, strict=True)]


def describe(utterances: list[Utterance]) -> str:
    minutes = sum(utterance.samples for utterance in utterances) / SAMPLE_RATE / 60
    duration = f"{minutes:.1f} minutes" if minutes < 120 else f"{minutes / 60:.1f} hours"
    return f"{len(utterances):,} utterances, {duration}"


def _read_chapter(chapter: Path) -> dict[str, str]:
    """Each transcribed audio file's path and its text."""
    present = {path.name for path in files_ending(".flac", chapter)}
    texts = {}
    for transcript in files_ending(".trans.txt", chapter):
        for line in read_transcript(transcript):
            audio = f"{line.name}.flac"
            if audio not in present:
                raise UsageError(
                    f"{transcript}, line {line.number}: there is no audio file {audio} beside it. "
                    "Restore the file, or remove the line."
                )
            texts[f"{chapter}/{audio}"] = line.text
    if present and not texts:
        raise UsageError(
            f"{chapter} has audio, but its *.trans.txt is missing or empty. "
            "Restore the transcript, or remove the folder."
        )
    return texts
