"""Generate clicks in Criteo's format, to train with no network. No real log went into them."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from elaunch.recipes.common.cache import make_once

from .files import CATEGORIES, INTEGERS

# The cache survives upgrades, so change this name whenever the generated rows change.
FOLDER_NAME = "synthetic-1"
DAYS, ROWS_PER_DAY = 8, 40_000

_VOCABULARIES: list[int] = np.geomspace(3, 3000, CATEGORIES).round().astype(int).tolist()
_LARGEST_COUNT = 9999
_EMPTY_SHARE = 0.1


def synthetic_days(cache: Path) -> Path:
    return make_once(cache / FOLDER_NAME, _generate)


def _generate(folder: Path) -> None:
    print("generating synthetic clicks (once; they are kept in the cache)", flush=True)
    for day in range(DAYS):
        (folder / f"synthetic_day_{day}").write_bytes(day_of_clicks(day, ROWS_PER_DAY))


def day_of_clicks(day: int, rows: int) -> bytes:
    """Each field has a hidden effect on the odds of a click, which is the same on all days."""
    all_days_rng, day_rng = np.random.default_rng(0), np.random.default_rng(day + 1)
    logits = np.full(rows, -1.6)
    columns: list[NDArray[np.bytes_]] = []

    def add_column(
        texts: list[bytes], effects: NDArray[np.float64], picks: NDArray[np.int64]
    ) -> None:
        is_empty = day_rng.random(rows) < _EMPTY_SHARE
        logits[~is_empty] += (effects[picks] - effects[picks].mean())[~is_empty]
        columns.append(
            np.array([b"\t" + text for text in (*texts, b"")])[np.where(is_empty, -1, picks)]
        )

    counts = np.arange(-2, _LARGEST_COUNT)
    count_texts = [b"%d" % count for count in counts]
    for _ in range(INTEGERS):
        effects = all_days_rng.normal(0, 0.1) * np.log(counts + 3)
        add_column(count_texts, effects, _mostly_low(day_rng, len(counts), rows))
    for vocabulary in _VOCABULARIES:
        texts = [b"%08x" % code for code in all_days_rng.integers(1 << 32, size=vocabulary)]
        effects = all_days_rng.normal(0, 0.35, vocabulary)
        add_column(texts, effects, _mostly_low(day_rng, vocabulary, rows))

    labels = np.where(day_rng.logistic(size=rows) < logits, b"1", b"0")
    fields = [labels, *columns, np.full(rows, b"\n")]
    padded = np.hstack([column.view(np.uint8).reshape(rows, -1) for column in fields])
    return padded.tobytes().replace(b"\0", b"")


def _mostly_low(random: np.random.Generator, choices: int, rows: int) -> NDArray[np.int64]:
    """As by Zipf's law: a few values are common, and most are rare."""
    ranks = (choices + 1) ** random.random(rows)
    return np.asarray(ranks.clip(max=choices), np.int64) - 1
