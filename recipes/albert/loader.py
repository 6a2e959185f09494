"""Feed training batches through a torch DataLoader."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import Dataset

from elaunch.recipes.common.torch_ranks import loader

from .examples import Batch, Examples


@dataclass(frozen=True)
class _Pairs(Dataset[Any]):
    examples: Examples

    def __getitems__(self, rows: list[Any]) -> Batch:
        # The sampler's rows are ints with a `seed`, which does not depend on the rank.
        return self.examples.batch(rows, [row.seed for row in rows])


def training_batches(examples: Examples, sampler: Any, workers: int) -> Iterable[Batch]:
    """The batches that `sampler`, from `job.sampler`, picks from the job's current step on."""
    return loader(_Pairs(examples), sampler, workers)
