"""Windows of text, cut into the same number of passes (micro-batches) on every rank.

Every pass through a sharded model is a series of collectives. So a rank whose share is shorter than
the others', or empty, must still make as many passes as they do.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

import elaunch
from elaunch.recipes.common.text.corpus import Corpus, open_corpus
from elaunch.recipes.common.text.tokens import Text, Tokens

from .settings import Settings

# Windows, and each one's weight in the mean loss over all ranks and passes: 0 for padding.
Pass = tuple[Tokens, NDArray[np.float32]]


def prepare_corpus(settings: Settings) -> Corpus:
    size = settings.resolved_size()
    corpus = open_corpus(settings.data, size.vocabulary, settings.cache)
    if not corpus.held_out.window_count(size.context):
        raise elaunch.UsageError(
            f"recipe.data leaves {len(corpus.held_out):,} tokens to hold out, and a window takes "
            f"{size.context + 1:,}. Give more text, or a folder with a longer valid.txt in it."
        )
    if (windows := corpus.train.window_count(size.context)) < size.batch_size:
        raise elaunch.UsageError(
            f"the training text fills {windows:,} windows of {size.context:,} tokens, and a batch "
            f"takes {size.batch_size:,}. Give more text in recipe.data, or lower recipe.batch_size."
        )
    return corpus


@dataclass(frozen=True)
class Batches:
    job: elaunch.Job
    corpus: Corpus
    settings: Settings
    devices_per_rank: int = 1
    shard: tuple[int, int] | None = None  # replaces (rank, world size) if ranks share their rows

    def training(self, step: int) -> Iterator[Pass]:
        text, size = self.corpus.train, self.settings.resolved_size()
        self.settings.check_world_size(self.job.world_size)
        windows, seed = text.window_count(size.context), self.settings.seed
        rows = self.job.indices(step, windows, size.batch_size, seed=seed, shard=self.shard)
        return self._passes(text, rows, size.batch_size, at_least=self.settings.pipeline_stages)

    def held_out(self) -> Iterator[Pass]:
        text = self.corpus.held_out
        windows = text.window_count(self.settings.resolved_size().context)
        scored = min(self.settings.eval_sample or windows, windows)
        evenly_spaced = np.arange(scored, dtype=np.int64) * windows // scored
        own, shares = self._shard()
        return self._passes(text, np.array_split(evenly_spaced, shares)[own], scored)

    def _shard(self) -> tuple[int, int]:
        return self.shard or (self.job.rank, self.job.world_size)

    def _passes(
        self, text: Text, share: NDArray[np.int64], total: int, at_least: int = 1
    ) -> Iterator[Pass]:
        """The number and the shape of the passes depend on `total`, never on this rank's share."""
        context = self.settings.resolved_size().context
        longest_share = math.ceil(total / self._shard()[1])
        most_rows = self.settings.micro_batch_size * self.devices_per_rank
        count = max(at_least, math.ceil(longest_share / most_rows))
        for rows in np.array_split(share, count):
            padding = (0, math.ceil(longest_share / count) - len(rows))
            row_weights = np.full(len(rows), 1 / total, np.float32)
            windows = np.pad(text.windows(rows, context), (padding, (0, 0)))
            yield windows, np.pad(row_weights, padding)
